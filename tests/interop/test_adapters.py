import pickle

import pytest

import shmarray as sa


def test_a_class_with_no_module_is_pickled_as_without_us():
    cloudpickle = pytest.importorskip("cloudpickle")
    sa.zeros(1)
    nameless = eval("type('Nameless', (), {})", {})
    assert not hasattr(nameless, "__module__")
    assert type(pickle.loads(cloudpickle.dumps(nameless()))) is nameless

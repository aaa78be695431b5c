import json
import pickle

import numpy as np
import pytest

import shmarray as sa
from shmarray._client import signed_text
from tests.support import python, stop_daemon, store_path, wait_until


def test_the_text_is_one_short_word_that_another_process_can_use():
    held = sa.share({"rows": np.zeros((2, 3)), "title": "x" * 10_000})
    texts = [str(sa.ref(obj)) for obj in (held, held["rows"][1])]
    assert all(len(text) < 300 and json.dumps(text) == f'"{text}"' and " " not in text for text in texts)
    assert str(sa.Ref.parse(texts[0] + "\n")) == str(pickle.loads(pickle.dumps(sa.ref(held)))) == texts[0]
    python(f"os.environ['SHMARRAY_STORE'] = 'another'; sa.Ref.parse({texts[1]!r}).get()[:] = 1")
    assert sa.Ref.parse(texts[0]).get()["rows"].sum(axis=1).tolist() == [0, 3]


def test_damaged_text_is_refused():
    held = sa.zeros(1)
    text = str(sa.ref(held))
    changed = text[:40] + "AB"[text[40] == "A"] + text[41:]
    for bad in ("", "name", repr(sa.ref(held)), changed, *(text[:length] for length in range(len(text)))):
        with pytest.raises(ValueError, match="Ref"):
            sa.Ref.parse(bad)
    with pytest.raises(TypeError, match="must be a str"):
        sa.Ref.parse(text.encode())


def test_text_that_the_store_did_not_sign_is_never_unpickled(monkeypatch):
    held = sa.zeros(1)
    assert sa.Ref.parse(str(sa.ref(held))).get().size == 1
    with monkeypatch.context() as patch:
        patch.setattr(signed_text, "_sign", lambda *_, **__: bytes(16))
        forged = signed_text.encode(bytes(store_path()), pickle.dumps("any object"))
    with pytest.raises(sa.NotFoundError, match="another machine's or user's"):
        sa.Ref.parse(forged).get()


def test_the_text_outlives_the_daemon_but_not_the_value():
    text = str(reference := sa.ref(sa.ones(1, name="x", keep=True)))
    stop_daemon()
    assert sa.Ref.parse(text).get()[0] == 1
    sa.unlink("x")
    with pytest.raises(sa.NotFoundError, match="has left the store"):
        sa.Ref.parse(text).get()
    stop_daemon()
    wait_until(lambda: not store_path().exists())
    for late in (text, str(reference)):
        with pytest.raises(sa.NotFoundError):
            sa.Ref.parse(late).get()

"""What `help()` shows: each public call's arguments, errors and an example, which runs."""

import doctest
import inspect
import re

import numpy as np
import pytest

import shmarray as sa
from tests.support import own_members

# One line says all about these, which are as in `multiprocessing` or in a dict.
BRIEF = {"cancel_join_thread", "close", "empty", "full", "get_nowait", "join_thread", "put_nowait", "qsize"}
BRIEF |= {"abort", "acquire", "get_value", "is_set", "release", "reset", "set", "wait", "wait_async"}
BRIEF |= {"clear", "items", "pop", "popitem", "setdefault", "update", "values", "Dict.get"}


def public_calls():
    for module in (sa, *(getattr(sa, name) for name in sa._SUBMODULES)):
        for name in module.__all__:
            member, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(member) or not (
                issubclass(member, Exception) or name in ("Info", "Stats", "Ref", "Follower")
            ):
                yield path, member
            if inspect.isclass(member):
                methods = {key: each for key, each in own_members(member).items() if inspect.isfunction(each)}
                long = (key for key in methods if BRIEF.isdisjoint({key, f"{name}.{key}"}))
                yield from ((f"{path}.{key}", methods[key]) for key in long)


CALLS = dict(public_calls())
NEEDING_A_GPU = [path for path, call in CALLS.items() if "# needs a GPU" in call.__doc__]


@pytest.mark.parametrize("path", CALLS)
def test_it_names_its_arguments_and_errors_and_has_an_example(path):
    text = inspect.getdoc(CALLS[path])
    described = set(re.findall(r"\w+", text.partition("Args:")[2].partition("Raises:")[0]))
    assert "The same as torch's" in text or set(inspect.signature(CALLS[path]).parameters) - {"self"} <= described
    assert ("Raises:" in text or "raises nothing" in text) and ">>> " in text


@pytest.mark.parametrize("path", [path for path in CALLS if path not in NEEDING_A_GPU])
def test_its_example_is_true(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_example(path)


def check_example(path):
    test = doctest.DocTestParser().get_doctest(CALLS[path].__doc__, {"np": np, "sa": sa}, path, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(test)
    assert attempted and not failed, path

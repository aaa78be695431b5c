"""The global random generators of a worker: seeding them, and saving and restoring their states."""

import base64
import contextlib
import ctypes
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from shmarray._interop import adapters

# 624 words and a position.
_MT19937_BYTES = 625 * 4


class _Generator(NamedTuple):
    seed: Callable[[int], object]
    # It runs after every batch, and gives something else once a number has been drawn.
    fingerprint: Callable[[], object]
    save: Callable[[], Any]
    restore: Callable[[Any], object]


def plain_state(state: Any) -> dict[str, Any]:
    """That of a NumPy generator, with lists for its arrays."""
    plain: dict[str, Any] = msgspec.to_builtins(state, enc_hook=np.ndarray.tolist)
    return plain


def _python_fingerprint() -> object:
    # The bytes of the generator's C object. `getstate` would make an integer of each of its words.
    generator, start = random.getrandbits.__self__, object.__basicsize__  # type: ignore[attr-defined]
    return ctypes.string_at(id(generator) + start, random.Random.__mro__[1].__basicsize__ - start)


def _numpy_fingerprint() -> object:
    # `get_state` would take a fifth of a small batch's time.
    if type(bits := np.random.get_bit_generator()) is np.random.MT19937:  # type: ignore[attr-defined]
        return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
    return _save_numpy()


def _save_numpy() -> Any:
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        # As JSON, because MessagePack has no integers of 128 bits.
        return msgspec.json.encode(plain_state(state))
    state["state"]["key"] = state["state"]["key"].tobytes()
    return state


def _restore_numpy(state: Any) -> None:
    if isinstance(state, bytes):
        state = msgspec.json.decode(state)
    else:
        state["state"]["key"] = np.frombuffer(state["state"]["key"], np.uint32)
    np.random.set_state(state)


_GENERATORS = {
    "random": _Generator(
        random.seed, _python_fingerprint, random.getstate, lambda s: random.setstate((s[0], tuple(s[1]), s[2]))
    ),
    "numpy": _Generator(np.random.seed, _numpy_fingerprint, _save_numpy, _restore_numpy),
    "torch": _Generator(
        lambda seed: adapters.library("torch").seed_worker(seed),
        lambda: adapters.library("torch").random_state(),
        lambda: adapters.library("torch").random_state(),
        lambda state: adapters.library("torch").set_random_state(state),
    ),
}


def _imported() -> list[tuple[str, _Generator]]:
    return [item for item in _GENERATORS.items() if sys.modules.get(item[0]) is not None]


def seed(number: int) -> dict[str, Any]:
    """Returns the fingerprints that this gave them."""
    for _, generator in _imported():
        generator.seed(number)
    return {name: generator.fingerprint() for name, generator in _imported()}


def changed_since(seeded: dict[str, Any]) -> dict[str, str]:
    return {
        name: base64.b64encode(msgspec.msgpack.encode(generator.save())).decode()
        for name, generator in _imported()
        if generator.fingerprint() != seeded.get(name)
    }


def restore(states: dict[str, str]) -> None:
    for name, state in states.items():
        _GENERATORS[name].restore(msgspec.msgpack.decode(base64.b64decode(state)))


@contextlib.contextmanager
def undone() -> Iterator[None]:
    """Whatever is drawn inside is drawn again afterwards."""
    states = changed_since({})
    yield
    restore(states)

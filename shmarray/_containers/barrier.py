"""`Barrier`. Its state is one word, so each arrival, break or reset is one step."""

import threading
import time
from typing import NamedTuple

import numpy as np

from shmarray._api import NO_KEEP, Keep, arguments
from shmarray._arrays import Array, atomics, live, memories
from shmarray._client import presence, store as stores
from shmarray._containers.container import Container
from shmarray._containers.stream import deadline
from shmarray._errors import StoreFullError
from shmarray._store.descriptor import SIGNALS
from shmarray._transport.bells import Bell

_MOST_PARTIES = (1 << 16) - 1
# After its bell: its state, and the tokens of the processes that have waited on it.
_STATE, _MEMBERS = 1, 2
_FURTHER_MEMBERS = 1024
_ROUNDS, _REMEMBERED = 1 << 24, 23


class _State(NamedTuple):
    round: int
    # A bit for each of the last rounds, the latest lowest: whether it was completed, and not reset.
    completed: int
    is_broken: bool
    waiting: int

    @classmethod
    def of(cls, word: int) -> "_State":
        return cls(word >> 40, word >> 17 & (1 << _REMEMBERED) - 1, word >> 16 & 1 == 1, word & _MOST_PARTIES)

    def word(self) -> int:
        return self.round << 40 | self.completed << 17 | self.is_broken << 16 | self.waiting

    def next_round(self, is_completed: bool) -> "_State":
        return _State((self.round + 1) % _ROUNDS, (self.completed << 1 | is_completed) % (1 << _REMEMBERED), False, 0)


class Barrier(Container):
    """A meeting point for `parties` processes or threads, as `multiprocessing.Barrier`.

    Once a process that has waited on it has ended, every unfinished wait raises `threading.BrokenBarrierError`, until
    `reset`. So does one after `abort`, and after another wait has timed out or been interrupted.

    Args:
        parties: How many must wait before all go on, up to 65,535.
        name, keep, replace: As for `share`.

    Raises:
        ExistsError: The name is in use, and `replace` is false.

    Example:
        >>> sa.Barrier(1).wait()
        0
    """

    __module__ = "shmarray"
    __slots__ = ("__dict__", "_bell", "_store", "_words")

    def __init__(self, parties: int, *, name: str | None = None, keep: Keep = NO_KEEP, replace: bool = False) -> None:
        naming = arguments.naming(name, keep, replace)
        count = arguments.count(parties, "parties", 1, _MOST_PARTIES)
        mapping = live.create(stores.current(), 8 * (_MEMBERS + count + _FURTHER_MEMBERS), SIGNALS)
        self._publish((live.header_of(mapping), count), naming)

    def _load(self, state: tuple[Array, int]) -> None:
        mapping = live.mapping_of(state[0], "Barrier")
        self._store, self._bell = mapping.store, Bell(mapping, 0)
        self._words = memories.array_in(mapping, (mapping.descriptor.size // 8,), np.dtype(np.uint64))

    @property
    def parties(self) -> int:
        """How many must wait before all go on."""
        return self._state[1]  # type: ignore[no-any-return]

    @property
    def n_waiting(self) -> int:
        """How many are waiting."""
        return 0 if (state := self._look()).is_broken else state.waiting

    @property
    def broken(self) -> bool:
        """Whether a wait would raise `BrokenBarrierError`."""
        return self._look().is_broken

    def wait(self, timeout: float | None = None) -> int:
        """Wait for all parties, and return a number below `parties` that no other gets. `timeout` is in seconds."""
        until, wait = deadline(True, timeout), _Wait(self)
        try:
            wait.arrive()
            self._bell.wait_for(wait.is_over, until, presence.SECONDS_BETWEEN_LOOKS)
        finally:
            wait.leave()
        return wait.result()

    async def wait_async(self) -> int:
        """As `wait`, for asyncio. Cancelling it breaks the barrier, as a timeout does."""
        wait = _Wait(self)
        try:
            wait.arrive()
            await self._bell.await_for(wait.is_over, presence.SECONDS_BETWEEN_LOOKS)
        finally:
            wait.leave()
        return wait.result()

    def reset(self) -> None:
        """Make it empty and whole again. Whoever is waiting gets `BrokenBarrierError`."""
        for index, token in self._dead_members():
            atomics.compare_exchange(self._words, index, token, 0)
        while not self._change(state := self._read(), state.next_round(False)):
            pass

    def abort(self) -> None:
        """Break it."""
        while not self._change(state := self._read(), state._replace(is_broken=True)):
            pass

    def _read(self) -> _State:
        return _State.of(atomics.load(self._words, _STATE))

    def _change(self, old: _State, new: _State) -> bool:
        is_changed: bool = atomics.compare_exchange(self._words, _STATE, old.word(), new.word()) == old.word()
        if is_changed and (new.is_broken or new.round != old.round):
            self._bell.ring()
        return is_changed

    def _break(self, round: int) -> None:
        while (state := self._read()).round == round and not self._change(state, state._replace(is_broken=True)):
            pass

    def _look(self) -> _State:
        if not (state := self._read()).is_broken and self._dead_members():
            self._break(state.round)
        return self._read()

    def _dead_members(self) -> list[tuple[int, int]]:
        members, own = self._words[_MEMBERS:], presence.in_store(self._store)
        found = ((_MEMBERS + index, int(members[index])) for index in members.nonzero()[0].tolist())
        return [(index, token) for index, token in found if token and not own.is_alive(token)]

    def _join(self) -> None:
        members, token = self._words[_MEMBERS:], np.uint64(presence.in_store(self._store).token)
        while not (members == token).any():
            if not len(free := (members == 0).nonzero()[0]):
                raise StoreFullError(f"{len(members)} processes have waited on this Barrier, which is the limit")
            atomics.compare_exchange(members, free[0], 0, token)

    def __repr__(self) -> str:
        state = self._look()
        return f"<shmarray.Barrier, {'broken' if state.is_broken else f'{state.waiting} of {self.parties} waiting'}>"


class _Wait:
    def __init__(self, barrier: Barrier) -> None:
        self._barrier, self._look_at = barrier, time.monotonic() + presence.SECONDS_BETWEEN_LOOKS
        # The state that it has arrived in.
        self._found: _State | None = None

    def arrive(self) -> None:
        barrier = self._barrier
        if not barrier._read().is_broken:
            barrier._join()
        while True:
            # The last one must not complete a round for one who has died in it.
            is_last = (state := barrier._read()).waiting + 1 == barrier.parties
            if is_last and barrier._look() != state:
                continue
            self._found = state
            arrived = state.next_round(True) if is_last else state._replace(waiting=state.waiting + 1)
            if state.is_broken or barrier._change(state, arrived):
                return

    def is_over(self) -> bool:
        assert self._found is not None
        if time.monotonic() >= self._look_at:
            self._barrier._look()
            self._look_at = time.monotonic() + presence.SECONDS_BETWEEN_LOOKS / 2
        return (state := self._barrier._read()).is_broken or state.round != self._found.round

    def leave(self) -> None:
        """If its round is still open, the others would wait for ever."""
        if self._found is not None:
            self._barrier._break(self._found.round)

    def result(self) -> int:
        assert self._found is not None
        state = self._barrier._read()
        rounds = min((state.round - self._found.round) % _ROUNDS, _REMEMBERED)
        if self._found.is_broken or not (rounds and state.completed >> rounds - 1 & 1):
            raise threading.BrokenBarrierError(
                "the Barrier was reset or aborted, a wait on it gave up, or a process that had waited on it has ended"
            )
        return self._found.waiting

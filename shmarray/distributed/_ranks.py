"""Talking to the other ranks, so that one's death is an error on all the rest.

A collective would leave those who do not neighbour the dead rank waiting. So ranks agree through the first of them,
and go on relaying bytes whatever has failed.
"""

import pickle
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from shmarray._arrays import Array, device_of
from shmarray._errors import Error
from shmarray._gpu import interface as gpu
from shmarray._interop.torch_distributed import Group
from shmarray._pickling.exceptions import RemoteError

T = TypeVar("T")


class RankError(Error, RuntimeError):
    """Another rank died, or raised."""


class Ranks(Group):
    def each(self, step: Callable[[], T]) -> list[T]:
        """Every rank's result of `step`. If it raises on any, it raises on all."""
        try:
            outcome: Any = step()
        except BaseException as error:
            try:
                self._gather(RemoteError(error))
            except RankError:
                pass
            raise
        outcomes = self._gather(outcome)
        for rank, outcome in enumerate(outcomes):
            if isinstance(outcome, RemoteError):
                raise outcome.rebuild(RankError, f"on rank {rank}")
        return outcomes

    def relay(self, chunks: Iterable[Array], chain: list[int]) -> str | None:
        """Each rank of `chain` fills its chunks from the one before it.

        A failure is returned, since the traceback of one raised here would keep the memory.
        """
        place, lost = chain.index(self.own), None
        for chunk in chunks:
            landing = chunk if device_of(chunk) is None else np.empty(len(chunk), np.uint8)
            steps = [
                (landing is not chunk and place == 0, gpu.copy, landing, chunk),
                (place > 0, self._receive, landing, chain[place - 1]),
                (place < len(chain) - 1, self._send, landing, chain[(place + 1) % len(chain)]),
                (landing is not chunk and place > 0, gpu.copy, chunk, landing),
            ]
            for applies, step, *arguments in steps:
                try:
                    if applies:
                        step(*arguments)  # type: ignore[operator]
                except Error as error:
                    lost = lost or str(error)
        return lost

    def _gather(self, own: object) -> list[Any]:
        if self.own:
            self._send_object(own, 0)
            outcomes: list[Any] = self._receive_object(0)
            return outcomes
        outcomes = [own]
        for rank in range(1, self.count):
            try:
                outcomes.append(self._receive_object(rank))
            except RankError as error:
                outcomes.append(RemoteError(error))
        for rank in range(1, self.count):
            try:
                self._send_object(outcomes, rank)
            except RankError:  # The next step reports it, if there is one.
                pass
        return outcomes

    def _send_object(self, obj: object, rank: int) -> None:
        data = np.frombuffer(bytearray(pickle.dumps(obj)), np.uint8)
        self._send(np.array([len(data)], "<i8"), rank)
        self._send(data, rank)

    def _receive_object(self, rank: int) -> Any:
        self._receive(size := np.empty(1, "<i8"), rank)
        self._receive(data := np.empty(size[0], np.uint8), rank)
        return pickle.loads(data.data)

    def _send(self, array: Array, rank: int) -> None:
        self._move(self.send, array, rank)

    def _receive(self, array: Array, rank: int) -> None:
        self._move(self.receive, array, rank)

    def _move(self, operation: Callable[[Array, int], None], array: Array, rank: int) -> None:
        try:
            operation(array, rank)
        except RuntimeError as error:
            raise RankError(f"rank {rank} died, or did not answer within the group's timeout: {error}") from None

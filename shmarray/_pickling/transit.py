"""Pickling shared arrays by reference. Each message has one ticket for each stored value that it mentions."""

import contextvars
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from shmarray._arrays import Array, dtypes, places
from shmarray._client import Mapping, store as stores, tickets
from shmarray._errors import PrivateCopyWarning
from shmarray._gpu import interface as gpu
from shmarray._interop.adapter import OTHER, Adapter
from shmarray._interop.adapters import ADAPTERS, ARRAYS, CONTAINERS, GPU_ARRAYS, TENSOR_BYTES
from shmarray._pickling import packing, receiving

_TAUGHT = "_shmarray_taught"
# While a sender's pickler runs: its message, and those of the picklers that run inside it.
_messages: contextvars.ContextVar["dict[object, Message] | None"] = contextvars.ContextVar("shmarray", default=None)


class _Segments:
    """Pickles as an array's two mappings. The pickler's memo then lets all arrays in them share one attach."""

    def __init__(self, value: Mapping, memory: Mapping, ticket: str | None, is_own: bool) -> None:
        self.value, self.memory, self.ticket, self._is_own = value, memory, ticket, is_own

    def __reduce__(self) -> Any:
        memory = self.memory
        arguments = memory.store.raw_path, self.value.id, memory.id, memory.mode, self.ticket
        return receiving.attach_segments, (*arguments, True) if self._is_own else arguments


class Message:
    """What one pickle refers to."""

    def __init__(self, *, with_tickets: bool) -> None:
        self._with_tickets = with_tickets
        self.issued = tickets.Issued()
        self.segments: dict[tuple[int, int, bool], _Segments] = {}
        self._has_waited = False

    def reduce(self, obj: Any, adapter: Adapter) -> Any:
        """NotImplemented for whatever has no shared bytes, so that it is pickled as usual."""
        if adapter is ARRAYS or adapter is GPU_ARRAYS:
            return self._reduce_array(obj)
        if adapter is TENSOR_BYTES:
            return self._reduce_array(obj.array, of_tensor=True)
        if adapter is CONTAINERS and any(store.is_foreign() for store in stores.known()):
            found = map(places.locate, packing.pack(obj).leaves)
            if not all(place is None or self._can_reach(place.value.store) for place in found):
                return NotImplemented
        return adapter.send(obj)

    def _can_reach(self, store: stores.Store) -> bool:
        """False, with one warning, if this process has become another user and so cannot make a ticket."""
        if not (self._with_tickets and store.is_foreign()):
            return True
        if not store.has_warned:
            store.has_warned = True
            warnings.warn(
                f"this process now runs as uid {os.geteuid()}, and the store {store.path!r} is another user's. "
                "Its arrays are sent as copies. Only processes of one user can send arrays by reference",
                PrivateCopyWarning,
                stacklevel=1,
            )
        return False

    def _reduce_array(self, array: Array, *, of_tensor: bool = False) -> Any:
        if (place := places.locate_unmodified(array)) is None:
            return NotImplemented
        is_on_host = place.memory.device is None
        # A tensor is not copied, because torch shares every tensor that multiprocessing sends, of any size.
        if is_on_host and not of_tensor and place.is_received:
            return NotImplemented
        is_own = is_on_host and of_tensor and place.memory.mode == "r"
        key = id(place.value), id(place.memory), is_own
        if key not in self.segments:
            if not (self._can_reach(place.value.store) and places.has_file(place, for_sending=self._with_tickets)):
                return NotImplemented
            if not is_on_host and not self._has_waited:
                gpu.before_handing_over([array])
                self._has_waited = True
            place.memory.note_export()
            if (ticket := tickets.issue(place.value) if self._with_tickets else None) is not None:
                self.issued[ticket] = place.value.store
            self.segments[key] = _Segments(place.value, place.memory, ticket, is_own)
        layout = dtypes.encode(array.dtype), array.shape, array.strides, place.offset
        return receiving.array_in, (self.segments[key], *layout, array.flags.writeable)


def teach(pickler_class: Any, dumped: Callable[[tickets.Issued], None], *, is_sender: bool = True) -> None:
    """Make a pickler send shared arrays by reference. Without `is_sender`, only while a sender's `dump` runs.

    `dumped` gets the tickets of each finished message.

    We use `reducer_override`, because it sees subclasses, may decline, and outranks the reducers that torch registers.
    """
    if not isinstance(pickler_class, type) or not hasattr(pickler_class, "dump") or _TAUGHT in vars(pickler_class):
        return
    earlier: Callable[[Any, Any], Any] | None = getattr(pickler_class, "reducer_override", None)
    plain_dump = pickler_class.dump
    other, array, ndarray = OTHER, ARRAYS, np.ndarray

    def reducer_override(pickler: Any, obj: Any) -> Any:
        adapter = ADAPTERS[type(obj)]
        # Private arrays, and views of them, are let through in the fewest steps.
        if (
            adapter is not other
            and (
                adapter is not array
                or ((base := obj.base) is not None and (type(base) is not ndarray or base.base is not None))
            )
            and (messages := _messages.get()) is not None
        ):
            if pickler not in messages:
                messages[pickler] = Message(with_tickets=True)
            if (reduced := messages[pickler].reduce(obj, adapter)) is not NotImplemented:
                return reduced
        return NotImplemented if earlier is None else earlier(pickler, obj)

    def dump_message(pickler: Any, obj: Any) -> None:
        outer, messages = _messages.get(), {}  # type: ignore[var-annotated]
        _messages.set(messages)
        try:
            plain_dump(pickler, obj)
        except BaseException:
            # The message will never be sent, so nothing is in transit.
            while messages:
                tickets.withdraw(messages.popitem()[1].issued)
            raise
        if outer is not None:
            outer.update(messages)
        else:
            dumped({ticket: store for message in messages.values() for ticket, store in message.issued.items()})

    def dump(pickler: Any, obj: Any) -> None:
        if is_sender or _messages.get() is not None:
            # In a context of its own, so that not even Ctrl-C can leave the variable set.
            contextvars.copy_context().run(dump_message, pickler, obj)
        else:
            plain_dump(pickler, obj)

    for name, member in {_TAUGHT: True, "dump": dump, "reducer_override": reducer_override}.items():
        setattr(pickler_class, name, member)

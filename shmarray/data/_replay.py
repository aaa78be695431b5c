"""`ReplayBuffer`. `_core/replay.pxi` and `priorities.pxi` say how it works."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shmarray._api import NO_KEEP, Keep, arguments
from shmarray._arrays import Array, indexing, live
from shmarray._arrays.table import Table, describe_bytes
from shmarray._client import Mapping, attachment, creation, presence, store as stores
from shmarray._client.value_lock import WritersLock
from shmarray._containers.container import Container
from shmarray._core import core
from shmarray._errors import MismatchError
from shmarray._interop import adapters
from shmarray._os import process
from shmarray._store import holds
from shmarray._store.descriptor import REPLAY
from shmarray.data import _schema
from shmarray.data._schema import Schema

_LARGEST_CAPACITY = (1 << 40) - 1
_ID_LENGTH = 32


class Sample(NamedTuple):
    """What `ReplayBuffer.sample` returns."""

    data: Any
    ids: Array
    weights: Array


class _Randomness(process.State):
    """A forked child has its own."""

    def __init__(self) -> None:
        self.generator = np.random.default_rng()


class _Records(core.Replay):
    """Its parts are the pickled schema, and then the chunks."""

    _schema: Schema | None = None

    def schema(self) -> Schema | None:
        if self._schema is None and self.parts:
            schema = Schema.loads((part := self.map_part(0)).read(0, part.descriptor.size))
            self.set_sizes(schema.sizes)
            self._schema = schema
        return self._schema

    def fix_schema(self, pickled: bytes) -> Schema:
        """Unless another writer has been first."""
        # A lock of its own, since a `with` is for one thread.
        with WritersLock(self.mapping.store, self.mapping.id, math.inf, None):
            if not self.parts:
                (table := Table()).add_bytes(np.frombuffer(pickled, np.uint8), len(pickled))
                self._add(table.allocate(self.mapping.store, describe_bytes(len(pickled))).mapping)
        schema = self.schema()
        assert schema is not None
        return schema

    def presence(self) -> core.Presence:
        return presence.in_store(self.mapping.store)

    def map_part(self, part: int) -> Mapping:
        return attachment.on_host.by_id(self.mapping.store, self._id_of(part), "r+", through_hold=True)

    def new_chunk(self, chunk: int) -> None:
        zeroed, size = self.size_of_chunk(chunk)
        (part := Table().allocate(self.mapping.store, describe_bytes(size)).mapping).write(0, bytes(zeroed))
        self._add(part)

    def _id_of(self, part: int) -> str:
        return self.mapping.read(core.REPLAY_IDS_AT + _ID_LENGTH * part, _ID_LENGTH).decode(errors="replace")  # type: ignore[no-any-return]

    def _add(self, part: Mapping) -> None:
        # A writer that was killed here may have left its hold.
        if (left := self._id_of(self.parts)).isalnum() and (directory := self.mapping.store.opened()) is not None:
            holds.release(directory, f"{holds.Folder(holds.CHUNKS).entry(self.mapping.id)}/{left}")
        self.mapping.write(core.REPLAY_IDS_AT + _ID_LENGTH * self.parts, part.id.encode())
        creation.adopt(self.mapping, part, holds.CHUNKS)
        self.add_part()


class ReplayBuffer(Container):
    """The latest records of any number of writers, for any number of samplers. No killed writer can tear one.

    A record is arrays, tensors and numbers in dicts and tuples. The first one fixes their structure, shapes and dtypes.

    Args:
        capacity: How many records it has when it is full. Memory is taken as it fills.
        alpha: A record's chance is in proportion to `priority ** alpha`. With 0, all have the same.
        name, keep, replace: As for `share`.

    Raises:
        ExistsError: The name is in use, and `replace` is false.

    Example:
        >>> buffer = sa.data.ReplayBuffer(1000, alpha=0.6)
        >>> buffer.add({"state": np.zeros(4, "f4"), "reward": 1.0})
        >>> buffer.sample(32).data["state"].shape
        (32, 4)
    """

    __module__ = "shmarray.data"
    __slots__ = ("__dict__", "_is_writable", "_plan", "_records")
    _is_counted = True

    def __init__(
        self, capacity: int, *, alpha: float = 0.0, name: str | None = None, keep: Keep = NO_KEEP, replace: bool = False
    ) -> None:
        naming = arguments.naming(name, keep, replace)
        capacity = arguments.count(capacity, "capacity", 1, _LARGEST_CAPACITY)
        if not 0 <= alpha < math.inf:
            raise ValueError(f"alpha must be finite and not negative, not {alpha}")
        self._publish((_create(capacity, alpha, 0, 0.0),), naming)

    def _load(self, state: tuple[Array]) -> None:
        mapping = live.mapping_of(state[0], "ReplayBuffer")
        self._records = _Records(mapping, WritersLock(mapping.store, mapping.id, math.inf, None))
        self._is_writable = live.is_writable(state[0])
        # For the core's look at a record, once this process may write and knows the schema.
        self._plan: Any = None

    def _shared_state(self, can_refer: Callable[[Array], bool]) -> Any:
        return self._state if can_refer(self._state[0]) else _filled(*self._reduce_values()[1])._state

    def _reduce_values(self) -> Any:
        records = self._records
        with WritersLock(records.mapping.store, records.mapping.id, math.inf, None):
            first, fields, weights, schema = records.count - len(self), [], np.empty(len(self)), records.schema()
            if schema is not None:
                records.read(first, fields := schema.empty(len(weights)), weights)
        pickled = None if schema is None else schema.dumps()
        return _filled, (records.capacity, records.alpha, first, records.largest_weight, pickled, fields, weights)

    @property
    def capacity(self) -> int:
        """How many records it has when it is full."""
        return self._records.capacity

    def __len__(self) -> int:
        return min(self._records.count, self._records.capacity)

    def add(self, record: Any, priority: float | None = None) -> None:
        """Add a copy of one record, in place of the oldest if the buffer is full.

        Args:
            record: Arrays, tensors and numbers in dicts and tuples, or a `TensorDict`.
            priority: The default is the largest so far, or 1 at first.

        Raises:
            MismatchError: It does not fit the first record's structure, shapes and dtypes without loss.
            ValueError: The priority is negative or not finite.
            StoreFullError: There is no room.

        Example:
            >>> buffer = sa.data.ReplayBuffer(10)
            >>> buffer.add((np.zeros(2), 1))
            >>> len(buffer)
            1
        """
        if self._plan is None or (fields := core.flatten(self._plan, record)) is None:
            if priority is not None:
                self._weights(priority, 1)
            fields = self._schema_for(record, 0).fields_of(record, ())
        self._records.add(fields, priority if priority is None or type(priority) is float else _one(priority))

    def extend(self, batch: Any, priorities: Any = None) -> None:
        """Add many records, side by side.

        Args:
            batch: As a record, with a further first axis in each of its arrays.
            priorities: One number, or one for each record. The default is the largest so far.

        Raises:
            MismatchError, ValueError, StoreFullError: As for `add`. None has then been added.

        Example:
            >>> buffer = sa.data.ReplayBuffer(10)
            >>> buffer.extend({"state": np.zeros((25, 2))})
            >>> len(buffer)
            10
        """
        count = _schema.length_of(batch)
        weights = None if priorities is None else self._weights(priorities, count)
        self._records.extend(self._schema_for(batch, 1).fields_of(batch, (count,)), count, weights)

    def sample(self, n: int, *, beta: float = 0.4, rng: np.random.Generator | int | None = None) -> Sample:
        """Return `n` records, drawn with replacement, as a named tuple of `data`, `ids` and `weights`.

        `data` is a private batch, of the types that were added. `weights` are importance weights. The rarest record's
        is 1, and each other's is `(the least chance / its chance) ** beta`.

        Args:
            n: How many.
            beta: From 0, with which all weights are 1, to 1, with which they make up for the priorities in full.
            rng: A NumPy generator or a seed. By default each process has its own generator.

        Raises:
            ValueError: The buffer is empty, or every chance is 0.

        Example:
            >>> buffer = sa.data.ReplayBuffer(10, alpha=1)
            >>> buffer.extend(np.array([10, 20]), [0, 5])
            >>> buffer.sample(2).data.tolist()
            [20, 20]
        """
        if operator.index(n) < 0 or not 0 <= beta < math.inf:
            raise ValueError(f"n and beta must be finite and not negative, not {n} and {beta}")
        if not (records := self._records).count or (schema := records.schema()) is None:
            raise ValueError("the buffer is empty")
        process.notice_fork()
        generator = process.current[_Randomness].generator if rng is None else np.random.default_rng(rng)
        fields, ids, weights = schema.empty(n), np.empty(n, np.int64), np.empty(n)
        if not records.sample(generator.random(n), beta, fields, ids, weights):
            raise ValueError("every record has the priority 0")
        return Sample(schema.build(fields), ids, weights)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set the priorities of some records. An id whose record has been overwritten is ignored.

        Args:
            ids: As `sample` gave them.
            priorities: One number, or one for each id.

        Raises:
            ValueError: A priority is negative or not finite, or no record has had an id. None has then been set.

        Example:
            >>> buffer = sa.data.ReplayBuffer(10, alpha=1)
            >>> buffer.extend(np.array([10, 20]))
            >>> buffer.update_priorities([1], [0])
            >>> buffer.sample(2).data.tolist()
            [10, 10]
        """
        self._require_writable()
        rows = indexing.as_integers(ids if type(ids) is np.ndarray else adapters.on_host(ids)).ravel()
        self._records.schema()
        self._records.update(rows, self._weights(priorities, len(rows)))

    def _weights(self, priorities: Any, count: int) -> Array:
        if (given := _reals(priorities)).ndim and given.size != count:
            raise MismatchError(f"there are {given.size} priorities for {count} records")
        self._records.weigh(weights := given.ravel() if given.ndim else np.full(count, given))
        return weights

    def _schema_for(self, record: object, axes: int) -> Schema:
        self._require_writable()
        if (schema := self._records.schema()) is None:
            # Checked first, so that a refused batch fixes nothing.
            (schema := Schema.of(record, axes)).fields_of(record, (_schema.length_of(record),) if axes else ())
            schema = self._records.fix_schema(schema.dumps())
        self._plan = schema.plan
        return schema

    def _require_writable(self) -> None:
        if not self._is_writable:
            raise ValueError("it was attached read-only or copy-on-write; attach it with mode 'r+' to change it")

    def __repr__(self) -> str:
        return f"<shmarray.data.ReplayBuffer of {len(self)} records>"


def _reals(priorities: Any) -> Array:
    """A copy."""
    if (
        given := np.asarray(priorities if type(priorities) is np.ndarray else adapters.on_host(priorities))
    ).dtype.kind in "cOSU":
        raise TypeError(f"priorities must be real numbers, not {given.dtype}")
    return given.astype(np.float64, "C")


def _one(priority: Any) -> float:
    if (given := _reals(priority)).size != 1:
        raise MismatchError(f"there are {given.size} priorities for one record")
    return float(given.item())


def _create(capacity: int, alpha: float, first_id: int, largest_weight: float) -> Array:
    mapping = live.create(stores.current(), core.REPLAY_SIZE, REPLAY)
    core.Replay.lay_out(mapping, capacity, alpha, first_id, largest_weight)
    return live.header_of(mapping)


def _filled(
    capacity: int,
    alpha: float,
    first_id: int,
    largest: float,
    schema: bytes | None,
    fields: list[Array],
    weights: Array,
) -> ReplayBuffer:
    """Pickles name this."""
    buffer = object.__new__(ReplayBuffer)
    buffer._publish((_create(capacity, alpha, first_id, largest),), creation.UNNAMED)
    if schema is not None:
        buffer._records.fix_schema(schema)
        buffer._records.extend([np.asarray(field, order="C") for field in fields], len(weights), weights)
    return buffer

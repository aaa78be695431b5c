import collections
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeAlias, TypeVar, final

from typing_extensions import Buffer, Never, Self, disjoint_base

_T = TypeVar("_T")
_K = TypeVar("_K")
_M = TypeVar("_M", bound=Mapping)
_Keys: TypeAlias = tuple[Stamp, bytes | None, bytes | None]

# handles.pxi

@final
class Handle:
    """It owns a descriptor, which is closed when it is dropped and in a forked child, and is never 0, 1 or 2."""

    def __new__(cls, fd: int) -> Self: ...
    @property
    def closed(self) -> bool: ...
    def fileno(self) -> int: ...
    def is_ours(self) -> bool:
        """Whether it is open, and its number still leads where it did."""
    def close(self) -> None: ...
    def send(self, data: Buffer, enclosed: Handle | None = None) -> int: ...
    def receive(self, size: int, files: list[Handle]) -> bytes:
        """What a socket has ready, which is empty at its end. Descriptors that come with it are added to `files`."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *error: object) -> None: ...

def open_handle(path: bytes, flags: int, directory: int = ...) -> Handle: ...
def first_entries(path: bytes, count: int) -> list[str]: ...
def connect_to(path: bytes) -> Handle:
    """A non-blocking packet socket."""

def let_children_inherit() -> None:
    """For a process that runs only our code, and forks on purpose. It holds for the handles that are made later."""

@final
class Holding:
    """For one `with`. It releases the lock even where Ctrl-C makes Python 3.13 or 3.14 skip the block's end."""

    def __new__(cls, lock: Any) -> Self: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *error: object) -> None: ...

# byte_locks.pxi

SHARED: int
EXCLUSIVE: int
UNLOCKED: int

def try_lock(fd: int, kind: int, byte: int = 0) -> bool: ...
def wait_for_lock(fd: int, kind: int, byte: int) -> None: ...
def probe(fd: int, byte: int = 0, length: int = 1) -> int:
    """The kind of lock that other open files have on those bytes, without taking one. A length of 0 is all."""

def take_idle(idle: collections.deque[Handle]) -> Handle | None:
    """None unless the last one is still ours."""

# mappings.pxi

@disjoint_base
class Mapping:
    """The start of a file. It keeps that open file, and so its locks. A range outside it is a `FormatError`."""

    address: int
    mode: Any
    def __new__(cls, fd: int, size: int, mode: str) -> Self: ...
    def __len__(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def read(self, offset: int, size: int) -> bytes: ...
    def write(self, offset: int, data: Buffer) -> None: ...
    def map_over(self, offset: int, size: int, fd: int, is_shared: bool, is_writable: bool = True) -> None: ...
    def advise(self, offset: int, size: int, advice: int) -> bool:
        """`madvise`, and whether it worked."""
    def flush(self, size: int) -> None: ...

def fence() -> None:
    """The writer needs one between the data and its flag, and the reader one between the flag and the data."""

def address_of(array: Any) -> int: ...
def copy_bytes(target: int, source: int, size: int) -> None: ...
def write_to_file(fd: int, address: int, size: int, offset: int) -> None: ...

# bells.pxi

@disjoint_base
class Bell:
    """A waiter listens, looks for what it wants, and then sleeps. So it cannot miss a ring."""

    def __new__(cls, mapping: Mapping, offset: int) -> Self: ...
    @property
    def count(self) -> int: ...
    def listen(self) -> int:
        """Returns the count, which the next ring changes."""
    def ring(self) -> None: ...
    def flag(self) -> int:
        """It is odd while the flag is raised, and has another value after each change."""
    def raise_flag(self) -> None: ...
    def lower_flag(self) -> None: ...
    def sleep(self, seen: int, seconds: float = ...) -> None:
        """Return at once unless the count is still `seen`. It may also return early."""

# segments.pxi

LARGEST_DIRECT: int

def with_footer(
    text: bytes, offset: int, least: int, name: str | None, keep: float, table: tuple[int, int], flags: int
) -> bytes:
    """The trailer, of at least `least` bytes, for a descriptor's text that is to lie at `offset`."""

def resolve(directory: int, name: bytes) -> str | None: ...
def looks_live(directory: int, segment: str, fd: int) -> bool:
    """A client's look. True is certain; False is a question for the daemon."""

def hold_segment(
    directory: int, segment: str, through_hold: bool, found_as: bytes, kind: type[_M], mode: str
) -> tuple[_M, bytes] | None:
    """Look, lock, check and map. The whole file's mapping and its last bytes; or None if the daemon must be asked.

    Links count only `through_hold`. `found_as` is the path of a name that has just led to it, or empty.
    """

def is_open_only_here(fd: int) -> bool:
    """The kernel grants a write lease only if nobody else has the file open or mapped."""

def retire_if_dead(directory: int, segment: str) -> int | None:
    """For the daemon. None unless it was small and dead. Its size if it is now in spares/, and 0 if it is gone."""

# presence.pxi

@disjoint_base
class Presence:
    def __new__(cls, file: Handle, token: int) -> Self: ...
    @property
    def token(self) -> int: ...
    def is_ours(self) -> bool:
        """False if the program has forked or closed the file. It then cannot tell who lives."""
    def is_alive(self, token: int) -> bool: ...

@disjoint_base
class Participant:
    """A subclass gives `presence`."""

# board.pxi

BOARD_LAYOUT: int
LARGEST_BOARD: int
MOST_PLACES: int

@final
class Board(Presence):
    """`file` has the locks that show who lives. `memory` is another open file, which a forked child's mapping keeps."""

    def __new__(cls, file: Handle, token: int, path: bytes, memory: Handle) -> Self: ...
    @property
    def identity(self) -> tuple[int, int]: ...
    def is_usable(self) -> bool:
        """False once it is closed or deleted, or this process has forked or closed its descriptors."""
    def sweep(self) -> int:
        """Clear the places of the dead, and count the others."""
    def watch(self, number: int, ticket: int) -> bool:
        """Whether a place still has that ticket. If so, the file is read or touched when that changes."""
    def tickets(self) -> list[int]: ...
    def set_closed(self, is_closed: bool) -> None: ...
    def stamp(self, name: bytes) -> Stamp:
        """Take it before looking at the name."""
    def begin_change(self, name: bytes) -> None: ...
    def end_changes(self) -> None: ...

@final
class Stamp:
    """It is true for a short time, and only while its name is unchanged. A bare `Stamp()` is false."""

    def __bool__(self) -> bool: ...

# turns.pxi

@final
class Turn:
    """A place in the queue of a lock, for this thread or for an asyncio task. It leaves when it is dropped."""

    def __new__(cls, key: bytes, task: int = 0) -> Self: ...
    @property
    def closed(self) -> bool: ...
    def join(self, board: Board) -> bool:
        """Go to the end of the queue. False if the board has no room."""
    def is_queued(self) -> bool:
        """On a board that is still usable."""
    @property
    def has_come(self) -> bool:
        """Whether `ahead` has said so."""
    def ahead(self) -> tuple[int, int] | None:
        """The number and the ticket of the living place just ahead. None if it has the lock."""
    def wait(self, seconds: float) -> bool:
        """Whether it has got the lock. It does not notice that one who is ahead has died."""
    def rivals_here(self, board: Board) -> bool:
        """Whether its task, or without one this thread, has another place in the queue."""
    def close(self) -> None: ...

@disjoint_base
class Lock:
    """Up to two turns for one `with`. The subclass's `look_up` gives a stamp and their keys, and its `wait` waits."""

    def __new__(cls, store: Any, target: Any, seconds: float, keys: _Keys | None) -> Self: ...
    @property
    def store(self) -> Any: ...
    @property
    def target(self) -> Any: ...
    @property
    def seconds(self) -> float: ...
    @property
    def keys(self) -> _Keys | None: ...
    def fresh_keys(self) -> _Keys: ...
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None: ...
    def append(self, mapping: Mapping, element: bytes) -> bool:
        """Add to a growing segment, under the lock. False if more of it must be committed first."""

@final
class Entering:
    def __new__(cls, lock: Lock) -> Self: ...
    @property
    def done(self) -> None:
        """Reading it is the lock's `__enter__`, but no call, after which Python would look for a Ctrl-C."""

# access.pxi

# The daemon has a lock on this byte while clients may make segments by themselves.
DIRECT_BYTE: int
# It has one on this byte while nobody waits for a name. A client may then take a free or dead name by itself.
NAMING_BYTE: int

@final
class Access:
    def __new__(cls, directory: Handle, lock: Handle | None) -> Self: ...
    @property
    def user(self) -> int: ...
    def is_ours(self) -> bool:
        """False if the program has forked, closed the descriptors or become another user."""
    def daemon_runs(self) -> bool: ...
    def was_deleted(self) -> bool: ...
    def create(
        self, segment: str, spare: str | None, size: int, pieces: Iterable[tuple[int, int, int, object]], trailer: bytes
    ) -> Handle | None:
        """A small segment, filled and held. None if the daemon must be asked."""
    def find(self, name: bytes) -> str | None:
        """The id under a name. None also if no daemon runs."""
    def link_name(self, name: bytes, segment: str, board: Board) -> tuple[bool, bool]:
        """Whether a free or dead name has been taken, and whether somebody has begun to wait for one meanwhile."""

@final
class Selector(Generic[_T]):
    """Calls `select`, unless the user and two environment variables are as they were the last time."""

    # If set, it is called first each time.
    before: Callable[[], object] | None
    def __new__(cls, select: Callable[[], _T], first: bytes, second: bytes) -> Self: ...
    def __call__(self, *args: Never, **kwargs: Never) -> _T: ...

# leases.pxi

@disjoint_base
class Slot:
    """The first `capacity` bytes of a mapping. After those come the count of its users, and whether it is exported."""

    def __new__(cls, mapping: Mapping, capacity: int) -> Self: ...
    @property
    def mapping(self) -> Any: ...
    @property
    def capacity(self) -> int: ...
    @property
    def users(self) -> int: ...
    @property
    def is_exported(self) -> bool: ...
    def export(self) -> None: ...
    def add_users(self, count: int) -> None: ...
    def lease(self, over: Mapping) -> Lease: ...
    def lease_if_free(self) -> Lease | None: ...

def lease_first_free(slots: tuple[Slot, ...], least: int, most: int) -> Lease | None:
    """Of those whose capacity is in that range."""

@final
class Unread:
    """A message as one user of a slot. If it is dropped before it is settled, the slot is exported."""

    def __new__(cls, slot: Slot) -> Self: ...
    @property
    def slot(self) -> Any: ...
    def settle(self) -> None:
        """The message has passed."""

@final
class ReadOnly:
    """The base of a small array that was received read-only, over private bytes."""

    def __new__(cls, data: Buffer) -> Self: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Lease:
    """One user of a slot, until it is dropped. It is the base of arrays over the slot's bytes."""

    # Whether its arrays are not to be written to.
    is_readonly: bool
    # For a loan: the array that the user got.
    loaned: weakref.ref[Any] | None
    @property
    def slot(self) -> Any: ...
    @property
    def base(self) -> Any:
        """The mapping through which it sees them."""
    def __buffer__(self, flags: int, /) -> memoryview: ...

# ring.pxi

RING_SIZE: int
MOST_READERS: int
# A key is a record's number, shifted left so far, and a count of attempts.
KEY_SHIFT: int
FIRST_CHUNK_AT: int
MESSAGE_BELL_AT: int
ROOM_BELL_AT: int

@final
class Chunk:
    """`stop` is the next chunk's first number, or 0 for the current one. One that is lost has no mapping."""

    def __new__(cls, mapping: Mapping | None, offset: int, size: int, key: int, stop: int) -> Self: ...
    @property
    def size(self) -> int: ...

@disjoint_base
class Ring:
    """To add or take records, a subclass gives `chunk_for`, `grow`, `directory` and `directory_for_links`."""

    def __new__(cls, mapping: Mapping, segment: str) -> Self: ...
    @staticmethod
    def lay_out(mapping: Mapping, is_topic: bool, maxsize: int, drops: bool, dropped: int) -> None:
        """In zeroed memory."""
    @property
    def mapping(self) -> Any: ...
    @property
    def is_topic(self) -> bool: ...
    @property
    def maxsize(self) -> int: ...
    @property
    def drops(self) -> bool: ...
    @property
    def waits(self) -> bool: ...
    @property
    def tail(self) -> int:
        """The next record's number."""
    @property
    def current(self) -> int:
        """The key of the chunk that is being written to."""
    @property
    def is_shut(self) -> bool: ...
    def shut_down(self) -> None: ...
    def cursors(self) -> list[int]:
        """For each reader, its next number, or 0 if it has ended."""
    def start_reader(self, reader: int) -> None: ...
    def end_reader(self, reader: int) -> None: ...
    def passed(self) -> int:
        """No reader will claim a record before this number."""
    def oldest(self) -> int:
        """Nor are those before this one needed for the holds that they list."""
    def has_room(self, spins: bool) -> bool:
        """Or has been shut down. With `spins`, it may wait for a moment."""
    def append(self, head: bytes, data: Any, holds: bytes, spins: bool) -> int:
        """What `passed` will be once the record has. 0 if there is no room, and -1 if it has been shut down.

        Each of the `holds` is the first letter of its folder's kind, and an id.
        """
    def switch(self, mapping: Mapping, size: int, hold: bytes, replaced: int, stuck: int) -> bool:
        """Go on in a new chunk, unless somebody else has. `stuck` is the tail that a writer has left, or 0."""
    def release(self, mapped: int) -> int:
        """Remove the holds of the records that have passed. This process has mapped those of number `mapped`."""

@disjoint_base
class Reader:
    def __new__(cls, ring: Ring, reader: int) -> Self: ...
    @property
    def ring(self) -> Any: ...
    def unread(self) -> int: ...
    def dropped(self) -> int: ...
    def take(self, spins: bool) -> bytes | tuple[bytes | None, bytearray, int] | None:
        """The next record's head, or its head, its data and a number. The head is None if the record is lost.

        Unless that number is 0, the record has holds, and the caller has yet to `claim` it.
        """
    def claim(self, number: int) -> bool:
        """False if it has been taken or dropped meanwhile."""

# entries.pxi

# The numbers of those that a table's subclass makes.
ENTRY_KINDS: dict[str, int]

def keyed_hash(first: int, second: int, data: bytes) -> int: ...

# table.pxi and table_writer.pxi

TABLE_SIZE: int

@disjoint_base
class TableReader:
    """`_containers/dict_table.py` has the subclass that gives the methods which this one and `Table` call."""

    @property
    def mapping(self) -> Any: ...
    @property
    def max_bytes(self) -> int:
        """0 is no limit."""
    def get(self, key: object, default: object) -> Any: ...
    def has(self, key: object) -> bool: ...
    def scan(self, low: int) -> tuple[list[Any], int | None]:
        """The keys in a short range of hashes, and where the next range begins. The first begins at 0."""
    def counts(self) -> tuple[int, int, int]:
        """Its entries, their bytes, and how many have been evicted."""

@disjoint_base
class Table(TableReader):
    """Without `returns`, a method gives None for the value, which it then need not read."""

    def __new__(cls, mapping: Mapping, array_class: type, segment: str, lock: Lock) -> Self: ...
    @staticmethod
    def lay_out(mapping: Mapping, max_bytes: int, first: int, second: int) -> None:
        """In zeroed memory. The last two are the secret of its hash."""
    @property
    def largest_in_log(self) -> int:
        """A larger value needs a segment of its own."""
    def put(self, key: object, value: object, keeps_old: bool, returns: bool) -> Any: ...
    def update(self, items: Iterable[tuple[Any, Any]]) -> None: ...
    def pop(self, key: object, default: object, returns: bool) -> Any: ...
    def pop_oldest(self, returns: bool) -> tuple[Any, Any] | None: ...

# atomics.pxi

def atomic(operation: int, array: Any, index: Any, value: Any, expected: Any) -> Any:
    """The operations count from 0: load, store, add, exchange, and compare and exchange."""

def add_at(array: Any, rows: Any, offsets: Any, values: Any) -> None:
    """The caller has checked `rows`. `offsets` are those of a row's elements, and `values` the bytes of all."""

# permits.pxi

@disjoint_base
class Permits(Participant):
    """A subclass gives `wait`, which returns what is left of the timeout or something false."""

    def __new__(cls, mapping: Mapping, count: int) -> Self: ...
    @property
    def count(self) -> int: ...
    def try_acquire(self) -> bool: ...
    def acquire(self, block: bool = True, timeout: float | None = None) -> bool: ...
    def release(self) -> None: ...
    def __enter__(self) -> bool: ...
    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None: ...
    def count_free(self, presence: Presence | None) -> int:
        """With a presence, it first takes back the permits of the dead."""

# rows.pxi

def stack(rows: tuple[Any, ...], batch: Any) -> bool:
    """Copy them into an array of their class. False, perhaps half way, unless all have its dtype and fit."""

def gather(array: Any, indices: Any, batch: Any) -> bool:
    """The indices are int64 in C order, and are checked on the way. False unless each row is one run."""

def take_if_plain(array: Any, indices: Any, empty: Any, index_dtype: Any, most_bytes: int) -> Any:
    """`gather` into a new array, where checking in Python would take longer than the copy. Otherwise None."""

def as_positions(indices: list[Any], positions: Any, length: int) -> bool:
    """Copy them, if all are of the class `int` and from 0 up to `length`."""

# replay.pxi

REPLAY_SIZE: int
REPLAY_IDS_AT: int
COUNTS_SIZE: int

def counts_in(start: bytes) -> tuple[int, int, int | None]:
    """From the first bytes of a table or a replay buffer: its length, its bytes, and a table's evictions."""

@final
class Field:
    def __new__(cls, array_class: type, dtype: Any, shape: tuple[int, ...], size: int) -> Self: ...

def flatten(plan: Any, record: object) -> list[Any] | None:
    """The bytes of each field, or None unless the record plainly fits.

    A plan is a `Field`; or a class, its keys or None, and a plan for each item.
    """

@disjoint_base
class Replay(Participant):
    """A subclass gives `map_part` and `new_chunk`. A weight is `priority ** alpha`."""

    def __new__(cls, mapping: Mapping, lock: Lock) -> Self: ...
    @staticmethod
    def lay_out(mapping: Mapping, capacity: int, alpha: float, first_id: int, largest_weight: float) -> None:
        """In zeroed memory."""
    @property
    def mapping(self) -> Any: ...
    @property
    def capacity(self) -> int: ...
    @property
    def alpha(self) -> float: ...
    @property
    def count(self) -> int:
        """The next record's id."""
    @property
    def largest_weight(self) -> float: ...
    @property
    def parts(self) -> int:
        """How many segments it has: that of the schema, and then the chunks."""
    def add_part(self) -> None:
        """Once its id has been written, and it is held."""
    def set_sizes(self, sizes: tuple[int, ...]) -> None:
        """The bytes of each field. The methods below need them."""
    def size_of_chunk(self, chunk: int) -> tuple[int, int]:
        """The bytes at its start that must be zero, and all its bytes."""
    def weigh(self, priorities: Any) -> None:
        """Check them, and turn them into weights."""
    def add(self, fields: list[Any], priority: float | None) -> None: ...
    def extend(self, fields: list[Any], count: int, weights: Any) -> None: ...
    def update(self, ids: Any, weights: Any) -> None: ...
    def sample(self, shares: Any, beta: float, fields: list[Any], ids: Any, weights: Any) -> bool:
        """`shares` are random, from 0 to 1. It fills the last three. False if every priority is 0."""
    def read(self, first: int, fields: list[Any], weights: Any) -> None:
        """The records from that id on, for a caller that has the lock."""

# weak_table.pxi

@final
class WeakTable(Generic[_K, _T]):
    """It is cleaned as it grows. Threads and signal handlers need no lock."""

    @classmethod
    def __class_getitem__(cls, types: Any) -> Any: ...
    def get(self, key: _K) -> _T | None: ...
    def __setitem__(self, key: _K, value: _T, /) -> None: ...
    def discard(self, key: _K) -> None: ...
    def values(self) -> list[_T]: ...
    def count(self) -> int:
        """Forget the dead, and count the others."""

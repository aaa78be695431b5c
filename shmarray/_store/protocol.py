"""Messages between a client and the daemon: one JSON object in each SOCK_SEQPACKET packet.

Fields are only ever added, and unknown ones are ignored. Any request may be sent twice, since a client
repeats it when the daemon dies before answering.
"""

from typing import Annotated

import msgspec

from shmarray import _errors

MAX_MESSAGE = 16384
# No smaller segment's memory is used again.
SMALLEST_REUSED = 64 << 10
# A client that has an allowance makes so many small segments by itself, within so many seconds. It must then ask
# again, and so cannot get far ahead of the daemon's freeing.
ALLOWANCE, ALLOWANCE_SECONDS = 256, 0.1
# Their ids all begin with the same random digits, its `maker`.
MAKER_DIGITS = 8

SegmentId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
# With this after a segment's id, the keeper has its mapped file rather than its memory.
FILE_SUFFIX = ".file"
KeptId = Annotated[str, msgspec.Meta(pattern=r"\A([0-9a-f]{32}(\.file)?|board)\Z")]
# Seconds, or None for ever: JSON has no infinity.
Keep = Annotated[float, msgspec.Meta(ge=0)] | None
# A place on the board: its number and its ticket.
Word = Annotated[int, msgspec.Meta(ge=0)]
Place = tuple[Word, Word]


class Message(msgspec.Struct, tag_field="op", tag=str.lower, omit_defaults=True, gc=False):
    pass


class Create(Message):
    """Make a segment. Answered by `Held`."""

    size: Annotated[int, msgspec.Meta(gt=0)]
    # Refuse now, before the data is copied, if this name is live.
    name: str | None = None
    # How many bytes at the start may be left over from a dead segment, rather than zero.
    reusable: Annotated[int, msgspec.Meta(ge=0)] = 0
    # Keep out of /dev/shm, which ran out while the client was committing.
    overflow: bool = False
    # The memory that the client's cgroup and machine have left, if that is less than it needs.
    room: int | None = None
    # For a segment that grows: the bytes that are to count for now.
    charge: Annotated[int, msgspec.Meta(gt=0)] | None = None
    # Pages stay charged to the cgroup that committed them, so only a client with the same one may have them again.
    cgroup: str | None = None


class Allow(Message):
    """Ask for an allowance. Answered by `Allowed` or `Declined`."""

    maker: str


class Grow(Message):
    """Set what a growing segment counts for. Answered by `Held`, through which the client commits more."""

    id: SegmentId
    charge: Annotated[int, msgspec.Meta(gt=0)]
    room: int | None = None


class Allocate(Message):
    """Give GPU memory to a segment that the client has made in a memfd. Answered by `Held`."""

    id: SegmentId
    uuid: str
    size: Annotated[int, msgspec.Meta(gt=0)]
    # How to start a worker that has the client's libraries.
    command: Annotated[list[str], msgspec.Meta(min_length=1)]
    environment: dict[str, str] = {}
    classic: bool = False


class Free(Message):
    """From the daemon to a GPU worker, which answers with `Done`; or to its keeper, which does not answer."""

    id: KeptId


class Open(Message):
    """Become a holder of a live segment. Answered by `Held`."""

    id: SegmentId
    # Its mapped file is wanted too, as a second descriptor, if the daemon has that open.
    with_file: bool = False


class KeepFile(Message):
    """Keep the mapped file of a held segment open for those to whom it is sent. Answered by `Done` or `Declined`.

    It carries a descriptor of the file, unless the client can no longer open that.
    """

    id: SegmentId


class Find(Message, forbid_unknown_fields=True):
    """Become a holder of a name's segment. Answered by `Held`, or without `wait` by `Declined`."""

    name: str
    wait: bool = False
    # A value that will not do.
    other_than: SegmentId | None = None
    # The wait also ends, with `Declined`, once this place has been left.
    ahead: Place | None = None


class OpenBoard(Message):
    """Answered by `Done`, with descriptors of the board's file and of its memory."""


class AwaitTurn(Message):
    """Answered by `Done` once that place has been left."""

    ahead: Place


class Inspect(Message):
    """Read a live segment without holding it. Answered by `Seen`."""

    id: SegmentId


class Publish(Message):
    """Name a whole segment that the client holds. Answered by `Done`, or `Declined` if it has had another."""

    id: SegmentId
    name: str
    keep: Keep = 0.0
    replace: bool = False
    # The client has linked the name by itself, so only waiters are to be woken. It may have been unlinked since.
    is_linked: bool = False
    # If it replaces a live value, it gets that one's keep instead.
    inherits: bool = False


class Unlink(Message):
    """Remove the name if it still points at `id`. Answered by `Done`."""

    name: str
    id: SegmentId


class SetKeep(Message):
    """Answered by `Done`."""

    name: str
    keep: Keep
    # If given, the keep is only lengthened, and only if the name still points at this segment.
    lengthen: SegmentId | None = None


class Status(Message):
    """Free what is dead, then answer with `Report`."""

    # Give up the pool too.
    make_room: bool = False


class Stop(Message):
    """Answered by `Done`; the connection closes when the daemon has left."""


_ForSegments = Create | Allow | Grow | Allocate | Open | KeepFile | Inspect
Request = _ForSegments | Find | Publish | Unlink | SetKeep | OpenBoard | AwaitTurn | Status | Stop


class Held(Message):
    """Carries the segment's descriptor, already locked."""

    id: SegmentId
    # Of a new segment: how many bytes at the start are committed already, with stale contents.
    warm: int = 0
    # Of GPU memory: its rounded size, and its handle unless a second descriptor stands for it.
    device_size: int = 0
    classic_handle: bytes | None = None


class Allowed(Message):
    # Files in spares/ for the first of the segments.
    spares: list[str]


class Seen(Message):
    """Carries a read-only descriptor of the file that ends in the trailer."""


class Queued(Message):
    """The request waits, and a second answer follows. Hanging up cancels it."""


class Done(Message):
    pass


class Declined(Message):
    pass


class Preserve(Message):
    """Between the daemon and its keeper. It carries a descriptor of a memfd, and with `gpu` one of GPU memory too."""

    id: KeptId
    gpu: Held | None = None


class Restart(Message):
    """From a daemon to its keeper. It carries a file with JSON: the command that starts the next, and its environment.

    Either may be too long for a message. The command is empty if somebody else restarts the daemon.
    """


class Report(Message):
    pid: int
    segments: int
    nbytes: int
    capacity: int


class Failure(Message):
    code: str
    message: str


Reply = Held | Allowed | Seen | Queued | Done | Declined | Report | Failure

_UNKNOWN = "the daemon does not know this request"


class UnknownRequestError(_errors.DaemonError):
    """The daemon is of another release."""


_ERRORS: dict[str, type[Exception]] = {
    "not_found": _errors.NotFoundError,
    "exists": _errors.ExistsError,
    "full": _errors.StoreFullError,
    "format": _errors.FormatError,
    "cuda": _errors.CudaError,
    "refused": _errors.DaemonError,
}

encode = msgspec.json.Encoder().encode
_decode_request = msgspec.json.Decoder(Request).decode
_decode_reply = msgspec.json.Decoder(Reply).decode
decode_for_keeping = msgspec.json.Decoder(Preserve | Free | Restart | Stop | Done).decode
decode_order = msgspec.json.Decoder(Allocate | Free).decode


def decode_request(packet: bytes) -> Request:
    if len(packet) > MAX_MESSAGE:
        raise _errors.DaemonError(f"the request is longer than the limit of {MAX_MESSAGE} bytes")
    try:
        request: Request = _decode_request(packet)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise _errors.DaemonError(
            f"{_UNKNOWN} ({str(error)[:200]!r}). If this program has an older shmarray, upgrade it. "
            "If the daemon has, run `shmarray daemon stop` and try again"
        ) from None
    return request


def decode_reply(packet: bytes) -> Reply:
    try:
        reply: Reply = _decode_reply(packet)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise _errors.DaemonError(f"the daemon's answer cannot be read: {error}") from None
    return reply


def failure_of(error: Exception) -> Failure:
    code = next((code for code, kind in _ERRORS.items() if isinstance(error, kind)), "refused")
    return Failure(code, str(error))


def error_of(failure: Failure) -> Exception:
    if failure.message.startswith(_UNKNOWN):
        return UnknownRequestError(failure.message)
    return _ERRORS.get(failure.code, _errors.DaemonError)(failure.message)

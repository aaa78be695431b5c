"""What a name may be, and how it is spelt as a file name."""

from shmarray._errors import ExistsError

MAX_BYTES = 200

# The prefix makes "." and ".." ordinary; "/" becomes a character that no name may contain.
_PREFIX = b"="
_SLASH = b"\x01"


def encode(name: str) -> bytes:
    """The file name for `name`. Raises TypeError or ValueError if it is no valid name."""
    if not isinstance(name, str):
        raise TypeError(f"a name must be a str, not {type(name).__name__}")
    try:
        raw = name.encode()
    except UnicodeEncodeError:
        raise ValueError(f"the name {name[:MAX_BYTES]!r} is not valid Unicode text") from None
    if not raw:
        raise ValueError("a name cannot be empty")
    if len(raw) > MAX_BYTES:
        raise ValueError(f"the name {name[:40]!r}... is {len(raw)} UTF-8 bytes; the limit is {MAX_BYTES}")
    if not name.isprintable() and any(c < " " or "\x7f" <= c <= "\x9f" for c in name):
        raise ValueError(f"the name {name!r} contains a control character")
    return _PREFIX + raw.replace(b"/", _SLASH)


def decode(file_name: bytes) -> str | None:
    """The name that `file_name` spells, or None if it spells none."""
    try:
        name = file_name[1:].replace(_SLASH, b"/").decode()
        is_plain = name.isprintable() and 1 < len(file_name) <= MAX_BYTES and file_name.startswith(_PREFIX)
        return name if is_plain or encode(name) == file_name else None
    except ValueError:
        return None


def in_use(name: str) -> ExistsError:
    return ExistsError(
        f"the name {name!r} is in use. Pass `replace=True` to take it over, "
        "or call `get_or_create` to use the value that is there"
    )

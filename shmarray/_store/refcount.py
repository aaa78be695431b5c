"""Who keeps a segment alive. The kernel keeps the count, so there is no counter to get wrong.

Three things keep a segment:

1. A *holder*: an open file with a shared lock on byte 0. A process opens the segment, locks it, maps
   it and closes the descriptor. The mapping keeps the open file, and so the lock: `fork` inherits it;
   `munmap`, `exec` and SIGKILL drop it; PID namespaces make no difference.
2. A *hold*: a hard link under holds/, so the test is `st_nlink > 1`, a POSIX name apart. Only a holder makes one.
3. A *keep* in the footer, while the name in that footer points at the segment.

A segment with none of them is *dead*, and these rules settle every race about that:

- Only the daemon says "dead", and only under the exclusive lock, which shuts out new holders and
  therefore new holds. It removes the name, then the file, and then unlocks.
- A client may conclude "live" on its own. If the segment looks dead, it asks the daemon. Only the daemon
  knows whether a hold has expired, so links count only for a client that came with a ticket, or from a
  segment that it holds and that refers to this one.
- A client looks before it locks. Were it to lock first, two clients polling a dead name would each
  take the other for a holder and keep it alive.
- Having locked, a client checks that the name still leads there, or that the file is still under
  segments/: it may have died between the look and the lock.
- A client may take over the name of a dead segment, under the exclusive lock too. It does so by
  renaming a link that it has made before it checks the daemon's permit. So the daemon, which must not
  wait for a stopped client, ends every takeover by withdrawing the permit and removing those links.
- A timed keep runs from `idle_since`, which the daemon stamps under the exclusive lock and each new
  holder clears under its shared one. So a daemon's death can delay the clock, but never advance it.

A client's steps are in `_core/segments.pxi`.
"""

import enum
import os
import time

from shmarray._core import core
from shmarray._store import posix, trailer
from shmarray._store.descriptor import Descriptor
from shmarray._store.directory import Directory


class Verdict(enum.Enum):
    HELD = enum.auto()
    LINKED = enum.auto()
    KEPT = enum.auto()
    DEAD = enum.auto()


def has_holder(fd: int) -> bool:
    return core.probe(fd) == core.SHARED


def keep_of(directory: Directory, segment: str, footer: trailer.Footer | None) -> float:
    """The keep in force, in seconds."""
    if footer and footer.keep and footer.name and directory.resolve(footer.name) == segment:
        return footer.keep
    return 0.0


def expiry(footer: trailer.Footer, keep: float) -> float:
    """The monotonic time at which a keep runs out, if nobody attaches."""
    return (footer.idle_since or time.monotonic()) + keep


def _is_kept(directory: Directory, segment: str, footer: trailer.Footer | None) -> bool:
    keep = keep_of(directory, segment, footer)
    return footer is not None and keep > 0 and time.monotonic() < expiry(footer, keep)


def read_as_holder(fd: int, file_size: int) -> Descriptor:
    """A new holder must stop the idle clock, which this does."""
    footer, descriptor = trailer.read(fd, file_size)
    if footer.idle_since:
        trailer.write_idle_since(fd, file_size, 0.0)
    return descriptor


def survey(directory: Directory, segment: str, footer: trailer.Footer | None) -> Verdict:
    """What keeps a segment that has no holder. DEAD is final only after `shut_out_holders`."""
    if count_holds(directory, segment):
        return Verdict.LINKED
    return Verdict.KEPT if _is_kept(directory, segment, footer) else Verdict.DEAD


def count_holds(directory: Directory, segment: str) -> int:
    status = os.stat(f"segments/{segment}", dir_fd=directory.fd)
    if posix.was_named(status):
        # Through the POSIX name, so that one call counts it and the links, whenever somebody removes it.
        if (linked := posix.link_status(segment, status)) is not None:
            return max(linked.st_nlink - 2, 0)
        status = os.stat(f"segments/{segment}", dir_fd=directory.fd)
    return status.st_nlink - 1


def hold_for_client(fd: int) -> bool:
    """The daemon locks a file before handing it over, so that there is no moment without a holder."""
    return core.try_lock(fd, core.SHARED)


def shut_out_holders(fd: int) -> bool:
    """The daemon's exclusive lock, on a segment opened for writing. False if there is a holder."""
    return core.try_lock(fd, core.EXCLUSIVE)

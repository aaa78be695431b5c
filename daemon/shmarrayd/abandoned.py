"""Freeing what has died in this user's other stores, where no daemon is left to do it."""

import functools
import logging
import math
import os
import time

from shmarray._errors import Error
from shmarray._store import posix, settings
from shmarrayd import catalog, keeping
from shmarrayd.claim import Claim, claim_existing
from shmarrayd.expiry import TICKET_GRACE, HoldExpiry
from shmarrayd.loop import Loop
from shmarrayd.pool import Pool
from shmarrayd.segments import Segments

log = logging.getLogger(__name__)


def tidy_beside(loop: Loop, own_path: str) -> None:
    posix.remove_strays()
    base, own = os.path.split(own_path)
    try:
        others = [entry for entry in os.listdir(base) if entry.startswith(settings.store_prefix()) and entry != own]
    except PermissionError:
        return
    for other in others:
        _tidy(loop, os.path.join(base, other), {})


def _tidy(loop: Loop, path: str, orphaned_at: dict[str, float]) -> None:
    """Claim the store only for one pass, so that its own daemon can start with its own settings."""
    try:
        claim = claim_existing(path)
        if claim is None:
            return
        with claim.lock:
            keeper = keeping.connect(claim.directory)
            due = _sweep(loop, claim, orphaned_at) if keeper is None else math.inf
        # Only a daemon of that store can take over from its keeper, which starts one when we hang up.
        if keeper is not None:
            keeper.close()
    except FileNotFoundError:
        return
    except (Error, OSError) as error:
        log.warning("left %r alone: %s", path, error)
        return
    if due < math.inf:
        again = functools.partial(_tidy, loop, path, orphaned_at)
        loop.call_at(path, max(due, time.monotonic() + TICKET_GRACE), again)


def _sweep(loop: Loop, claim: Claim, orphaned_at: dict[str, float]) -> float:
    segments = Segments(claim.directory, Pool(loop, claim.directory))
    before = segments.nbytes
    expiry, count = HoldExpiry(segments, claim.lock.fileno(), orphaned_at), -1
    # What dies may leave holds that only a review removes.
    while count != len(segments.sizes):
        due, count, pending = expiry.review().due, len(segments.sizes), list(segments.sizes)
        while pending:
            judgement = segments.judge(pending.pop())
            pending += judgement.parts
            if judgement.expiry > time.monotonic():
                due = min(due, judgement.expiry)
    catalog.drop_dangling(segments)
    claim.clear_away()
    if segments.nbytes < before:
        log.info("freed %d bytes in the abandoned store %r", before - segments.nbytes, claim.directory.path)
    return due

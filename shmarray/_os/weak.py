"""Cleaning collections of weak references. Ours have no callbacks, which would swallow a Ctrl-C."""

import weakref
from typing import Any


def prune_list(references: "list[weakref.ref[Any]]") -> None:
    """It keeps what a signal handler appends meanwhile."""
    count = len(references)
    references[:count] = [reference for reference in references[:count] if reference() is not None]


def prune_dict(references: "dict[Any, weakref.ref[Any]]") -> None:
    for key, reference in references.copy().items():
        if reference() is None and references.get(key) is reference:
            del references[key]

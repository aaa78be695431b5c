"""Opening a store's board. `_core/board.pxi` says how it works."""

import os
import sys

from shmarray._core import core
from shmarray._store.directory import BOARD, Directory


def empty(size: int) -> bytes:
    return core.BOARD_LAYOUT.to_bytes(8, sys.byteorder).ljust(size, b"\0")


def adopt(file: core.Handle, memory: core.Handle) -> core.Board:
    """It raises `FormatError` if `memory` is empty or damaged."""
    with memory:
        return core.Board(file, memory, 1 + int.from_bytes(os.urandom(8), "little") // 4)


def open_in(directory: Directory) -> core.Board:
    return adopt(directory.open(BOARD, os.O_RDWR), directory.open(BOARD, os.O_RDWR))

"""Opening a store's board. `_core/board.pxi` says how it works."""

import os
import sys

from shmarray._core import core
from shmarray._os import process
from shmarray._store.directory import BOARD, Directory


def empty(size: int) -> bytes:
    return core.BOARD_LAYOUT.to_bytes(8, sys.byteorder).ljust(size, b"\0")


class Token(process.State):
    """What names this process on any board."""

    def __init__(self) -> None:
        self.number = 1 + int.from_bytes(os.urandom(8), "little") // 4


def adopt(store_path: str, file: core.Handle, memory: core.Handle) -> core.Board:
    """It raises `FormatError` if `memory` is empty or damaged."""
    process.notice_fork()
    with memory:
        return core.Board(os.fsencode(os.path.join(store_path, BOARD)), file, memory, process.current[Token].number)


def open_in(directory: Directory) -> core.Board:
    return adopt(directory.path, directory.open(BOARD, os.O_RDWR), directory.open(BOARD, os.O_RDWR))

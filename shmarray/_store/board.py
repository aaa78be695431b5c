"""Opening a store's board. `_core/board.pxi` says how it works."""

import os
import sys

from shmarray._core import core
from shmarray._os import process
from shmarray._store.directory import BOARD, Directory


def empty(size: int) -> bytes:
    return core.BOARD_LAYOUT.to_bytes(8, sys.byteorder).ljust(size, b"\0")


class Boards(process.State):
    def __init__(self) -> None:
        self.open = core.WeakTable[int, core.Board]()


def adopt(store_path: str, file: core.Handle, memory: core.Handle) -> core.Board:
    """It raises `FormatError` if `memory` is empty or damaged."""
    process.notice_fork()
    path, boards = os.fsencode(os.path.join(store_path, BOARD)), process.current[Boards].open
    with memory, process.guard():
        # A process must know its own places. But a token that has been seen dead must stay so.
        status = os.fstat(file.fileno())
        earlier = [board for board in boards.values() if board.identity == (status.st_dev, status.st_ino)]
        token = earlier[0].token if earlier else 1 + int.from_bytes(os.urandom(8), "little") // 4
        board = core.Board(file, token, path, memory)
        boards[id(board)] = board
    return board


def open_in(directory: Directory) -> core.Board:
    return adopt(directory.path, directory.open(BOARD, os.O_RDWR), directory.open(BOARD, os.O_RDWR))

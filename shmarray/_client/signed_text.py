"""A message as one word of text, which only a user of its store can have written.

The message is a pickle, and the text may pass through a queue or a web request that others can write to. So it is
signed with a secret that only the store's owner can read: the first bytes of the store's `daemon.lock`.
"""

import base64
import hashlib
import hmac
import os
import re
import zlib

from shmarray._errors import DaemonError
from shmarray._store.directory import DAEMON_LOCK, Directory

_PREFIX = "shmarray1:"
_SECRET, _SIGNATURE, _CHECKSUM = 32, 16, 4
# zlib's dictionary. It is a part of the format, so it stays as it is when these functions move.
_COMMON = b"shmarray._objects.references _rebuild shmarray._objects.transit _array _attach "


def encode(path: bytes, message: bytes) -> str:
    compressor = zlib.compressobj(9, wbits=-zlib.MAX_WBITS, zdict=_COMMON + path)
    body = path + b"\0" + compressor.compress(message) + compressor.flush()
    data = (_sign(path, body, create=True) or bytes(_SIGNATURE)) + body
    return _PREFIX + base64.urlsafe_b64encode(_checksum(data) + data).decode().rstrip("=")


def decode(text: str) -> tuple[bytes, bytes]:
    """The store's path and the message. The message is empty unless that store has signed it."""
    if not (match := re.fullmatch(rf"\s*{_PREFIX}([\w-]+)\s*", text, re.ASCII)):
        raise ValueError(f"{text[:60]!r} is not the text of a Ref; `str(ref)` gives that")
    data = base64.urlsafe_b64decode(match[1] + "==") if len(match[1]) % 4 != 1 else b""
    checksum, data = data[:_CHECKSUM], data[_CHECKSUM:]
    if checksum != _checksum(data):
        raise ValueError(f"the text of this Ref is cut short or damaged: {text[:60]!r}")
    signature, body = data[:_SIGNATURE], data[_SIGNATURE:]
    path, _, compressed = body.partition(b"\0")
    if (expected := _sign(path, body, create=False)) is None or not hmac.compare_digest(signature, expected):
        return path, b""
    return path, zlib.decompressobj(-zlib.MAX_WBITS, _COMMON + path).decompress(compressed)


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM, "little")


def _sign(path: bytes, body: bytes, *, create: bool) -> bytes | None:
    """None if this user has no such store, or it has no secret."""
    try:
        directory = Directory(os.fsdecode(path))
        with directory.open(DAEMON_LOCK, os.O_RDWR | os.O_APPEND) as file:
            # If several processes append at once, they all read what the first wrote.
            if create and len(os.pread(file.fileno(), _SECRET, 0)) < _SECRET:
                os.write(file.fileno(), os.urandom(_SECRET))
            secret = os.pread(file.fileno(), _SECRET, 0)
    except (FileNotFoundError, DaemonError):
        return None
    return hashlib.blake2b(body, key=secret, digest_size=_SIGNATURE).digest() if len(secret) == _SECRET else None

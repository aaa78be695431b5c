"""NumPy's .npy files."""

import os
import shutil
import stat
import tempfile
import tokenize

import numpy as np

from shmarray._arrays import dtypes
from shmarray._arrays.layout import Array
from shmarray._errors import FormatError


def read(path: str) -> Array:
    """The file's array over the page cache, so that sharing it makes no copy in between."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise FormatError(f"{path!r} is not a regular file")
    with open(path, "rb") as file:
        start = file.read(len(np.lib.format.MAGIC_PREFIX))
    if start != np.lib.format.MAGIC_PREFIX:
        raise FormatError(f"{path!r} is not a .npy file: it begins with {start!r}")
    try:
        return np.lib.format.open_memmap(path, "r")
    except (ValueError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        problem = "it is cut short" if "greater than file size" in str(error) else str(error)
        raise FormatError(f"cannot read {path!r}: {problem}") from None


def write(path: str, array: Array) -> None:
    """Replace the file in one step, so that a failure leaves the old one whole."""
    if dtypes.has_extension(array.dtype):
        raise FormatError(f"a .npy file cannot record the dtype {array.dtype}; convert it to float32 first")
    path = os.path.realpath(path)
    exists = os.path.exists(path)
    if exists and not os.path.isfile(path):
        raise FormatError(f"{path!r} is not a regular file")
    os.stat(os.path.dirname(path))
    with tempfile.TemporaryDirectory(prefix=".shmarray-", dir=os.path.dirname(path)) as folder:
        draft = os.path.join(folder, "draft")
        with open(draft, "wb") as file:
            np.lib.format.write_array(file, array, allow_pickle=False)
        if exists:
            shutil.copymode(path, draft)
        os.replace(draft, path)

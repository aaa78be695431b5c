"""One file for each foreign library. Only these files import such a library or use its private names.

To add an array library, write a file here that registers an `Adapter` for each of its classes, as `pandas.py` does,
and list it in `_FILES`. Look up any private name with `private.find`, and fall back to something safe without it.
"""

import functools

# First, since they import all that the other files need.
import shmarray._interop.multiprocessing
import shmarray._interop.picklers  # noqa: F401
from shmarray import _extras

# Each file is imported as soon as the module of that name is, whoever imports that.
_FILES = ("cupy", "numpy.ma", "pandas", "polars", "pyarrow", "scipy.sparse", "torch")

for _module in _FILES:
    # Unlike `importlib.import_module`, this does not raise if two threads are importing the two in opposite order.
    _extras.after_import(_module, functools.partial(__import__, f"{__name__}.{_module.partition('.')[0]}"))

# cloudpickle names a function only if its module has been imported. Otherwise it would send the function's code.
for _module in ("_objects.transit", "_objects.tensors", "_arrays.cupy_arrays"):
    __import__(f"shmarray.{_module}")

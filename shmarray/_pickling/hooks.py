"""All that we change in other libraries, so that they send shared arrays by reference and write to them rightly."""

import functools

from shmarray import _extras
from shmarray._interop import adapters, multiprocessing, picklers
from shmarray._pickling import transit


def install() -> None:
    """Each library gets its changes as soon as it is imported, whoever imports it."""
    teach = functools.partial(transit.teach, dumped=multiprocessing.dumped)
    multiprocessing.hook(teach)
    picklers.hook(teach)
    for package, file in adapters.LIBRARIES.items():
        # Unlike `importlib.import_module`, this does not raise if two threads are importing the two in opposite order.
        _extras.after_import(package, functools.partial(__import__, f"shmarray._interop.{file}"))

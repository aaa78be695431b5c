"""Every error of the library. Each takes one argument, its message, so each survives pickling."""


class Error(Exception):
    """The base of every shmarray error."""


class NotFoundError(Error, FileNotFoundError):
    """No live value has that name, or a reference's value is gone."""


class ExistsError(Error, FileExistsError):
    """A live value already has that name."""


class MismatchError(Error, ValueError):
    """The stored value is not of the shape, dtype or device asked for."""


class StoreFullError(Error, MemoryError):
    """The store, the machine or this process has no room for the value."""

    def __new__(cls, *arguments: object, **_: object) -> "StoreFullError":
        # Python refuses the inherited `MemoryError.__new__`, which tblib calls to unpickle. Dask brings tblib in.
        return Exception.__new__(cls, *arguments)


class WaitTimeoutError(Error, TimeoutError):
    """A wait reached its timeout."""


class FormatError(Error, ValueError):
    """A file or a stored value is damaged, foreign, or cannot hold the data."""


class DaemonError(Error, ConnectionError):
    """The store's daemon cannot be started or does not answer, or its directory is unusable."""


class CudaError(Error, RuntimeError):
    """A GPU was asked for and cannot be used."""


class PrivateCopyWarning(UserWarning):
    """Much of a shared object is not arrays, and each process gets its own copy of that."""


# Pickles and tracebacks name each by its public path.
for _kind in (Error, *Error.__subclasses__(), PrivateCopyWarning):
    _kind.__module__ = "shmarray"

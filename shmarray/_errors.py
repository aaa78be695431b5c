"""Every error of the library. Each takes one argument, its message, so each survives pickling."""


class Error(Exception):
    """The base of every shmarray error."""

    __module__ = "shmarray"


class NotFoundError(Error, FileNotFoundError):
    """No live value has that name, or a reference's value is gone."""

    __module__ = "shmarray"


class ExistsError(Error, FileExistsError):
    """A live value already has that name."""

    __module__ = "shmarray"


class MismatchError(Error, ValueError):
    """The stored value is not of the shape, dtype or device asked for."""

    __module__ = "shmarray"


class StoreFullError(Error, MemoryError):
    """The store, the machine or this process has no room for the value."""

    __module__ = "shmarray"


class WaitTimeoutError(Error, TimeoutError):
    """A wait reached its timeout."""

    __module__ = "shmarray"


class FormatError(Error, ValueError):
    """A file or a stored value is damaged, foreign, or cannot hold the data."""

    __module__ = "shmarray"


class DaemonError(Error, ConnectionError):
    """The store's daemon cannot be started or does not answer, or its directory is unusable."""

    __module__ = "shmarray"


class CudaError(Error, RuntimeError):
    """A GPU was asked for and cannot be used."""

    __module__ = "shmarray"


class PrivateCopyWarning(UserWarning):
    """Much of a shared object is not arrays, and each process gets its own copy of that."""

    __module__ = "shmarray"

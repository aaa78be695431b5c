"""Shared-memory arrays: attached by name, and freed with the last view whoever is killed."""

import importlib as _importlib
import sys as _sys

if _sys.platform != "linux":
    raise ImportError(
        f"shmarray runs only on Linux, whose file locks keep its reference counts; this is {_sys.platform}. "
        "Use it in a Linux container or virtual machine, or under WSL 2"
    )

__version__ = "0.2.0"

# Type checkers take this name as true. Importing `typing` would slow the daemon's start and `--help`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from shmarray import (
        aio as aio,
        atomic as atomic,
        cuda as cuda,
        data as data,
        distributed as distributed,
        sparse as sparse,
        torch as torch,
    )
    from shmarray._api.constructors import (
        empty as empty,
        empty_like as empty_like,
        empty_shared as empty_shared,
        full as full,
        ones as ones,
        zeros as zeros,
        zeros_like as zeros_like,
    )
    from shmarray._api.copying import (
        copy_into as copy_into,
        is_pinned as is_pinned,
        pin as pin,
        record_stream as record_stream,
        unpin as unpin,
    )
    from shmarray._api.files import flush as flush
    from shmarray._api.finding import attach as attach, get_or_create as get_or_create, lock as lock
    from shmarray._api.following import Follower as Follower, follow as follow
    from shmarray._api.inspection import (
        Info as Info,
        Stats as Stats,
        exists as exists,
        info as info,
        is_shared as is_shared,
        names as names,
        set_keep as set_keep,
        stats as stats,
        unlink as unlink,
        use_count as use_count,
    )
    from shmarray._api.posix import attach_posix as attach_posix, posix_name as posix_name
    from shmarray._api.references import Ref as Ref, ref as ref
    from shmarray._api.sharing import share as share
    from shmarray._api.taking import take as take
    from shmarray._api.views import view as view
    from shmarray._containers.barrier import Barrier as Barrier
    from shmarray._containers.dict import Dict as Dict
    from shmarray._containers.event import Event as Event
    from shmarray._containers.queue import Queue as Queue
    from shmarray._containers.semaphore import Semaphore as Semaphore
    from shmarray._containers.shared_list import SharedList as SharedList
    from shmarray._containers.topic import Topic as Topic
    from shmarray._containers.vector import Vector as Vector
    from shmarray._errors import (
        CudaError as CudaError,
        DaemonError as DaemonError,
        Error as Error,
        ExistsError as ExistsError,
        FormatError as FormatError,
        MismatchError as MismatchError,
        NotFoundError as NotFoundError,
        PrivateCopyWarning as PrivateCopyWarning,
        StoreFullError as StoreFullError,
        WaitTimeoutError as WaitTimeoutError,
    )
    from shmarray._formats.loading import load as load
    from shmarray._formats.saving import save as save
    from shmarray._transport.errors import ShutDownError as ShutDownError
else:
    _EXPORTS = {
        "_api.taking": "take",
        "_api.views": "view",
        "_containers.shared_list": "SharedList",
        "_containers.vector": "Vector",
        "_errors": "CudaError DaemonError Error ExistsError FormatError MismatchError NotFoundError "
        "PrivateCopyWarning StoreFullError WaitTimeoutError",
        "_formats.loading": "load",
        "_formats.saving": "save",
        "_api.constructors": "empty empty_like empty_shared full ones zeros zeros_like",
        "_api.inspection": "Info Stats exists info is_shared names set_keep stats unlink use_count",
        "_api.finding": "attach get_or_create lock",
        "_api.copying": "copy_into is_pinned pin record_stream unpin",
        "_api.files": "flush",
        "_api.following": "Follower follow",
        "_containers.queue": "Queue",
        "_containers.barrier": "Barrier",
        "_containers.dict": "Dict",
        "_containers.event": "Event",
        "_containers.semaphore": "Semaphore",
        "_containers.topic": "Topic",
        "_transport.errors": "ShutDownError",
        "_api.posix": "attach_posix posix_name",
        "_api.references": "Ref ref",
        "_api.sharing": "share",
    }
    _HOMES = {name: module for module, exported in _EXPORTS.items() for name in exported.split()}
    # Not in `__all__`: most need extras.
    _SUBMODULES = ("aio", "atomic", "cuda", "data", "distributed", "sparse", "torch")
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name in _SUBMODULES:
            return _importlib.import_module(f"shmarray.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'shmarray' has no attribute {name!r}")
        found = globals()[name] = getattr(_importlib.import_module(f"shmarray.{_HOMES[name]}"), name)
        # Pickles then name it by its public path, which never moves.
        found.__module__ = __name__
        return found

    def __dir__():
        return [*__all__, *(name for name in globals() if name.startswith("__"))]


del TYPE_CHECKING

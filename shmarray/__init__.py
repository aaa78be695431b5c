"""Shared-memory arrays: attached by name, and freed with the last view whoever is killed."""

import importlib as _importlib
import sys as _sys

if _sys.platform != "linux":
    raise ImportError(
        f"shmarray runs only on Linux, whose file locks keep its reference counts; this is {_sys.platform}. "
        "Use it in a Linux container or virtual machine, or under WSL 2"
    )

# Type checkers take this name as true. Importing `typing` would slow the daemon's start and `--help`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from shmarray import cuda as cuda
    from shmarray import data as data
    from shmarray import distributed as distributed
    from shmarray import sparse as sparse
    from shmarray import torch as torch
    from shmarray._arrays.views import view as view
    from shmarray._containers.shared_list import SharedList as SharedList
    from shmarray._containers.vector import Vector as Vector
    from shmarray._errors import CudaError as CudaError
    from shmarray._errors import DaemonError as DaemonError
    from shmarray._errors import Error as Error
    from shmarray._errors import ExistsError as ExistsError
    from shmarray._errors import FormatError as FormatError
    from shmarray._errors import MismatchError as MismatchError
    from shmarray._errors import NotFoundError as NotFoundError
    from shmarray._errors import PrivateCopyWarning as PrivateCopyWarning
    from shmarray._errors import StoreFullError as StoreFullError
    from shmarray._errors import WaitTimeoutError as WaitTimeoutError
    from shmarray._formats.loading import load as load
    from shmarray._formats.saving import save as save
    from shmarray._objects.constructors import empty as empty
    from shmarray._objects.constructors import empty_like as empty_like
    from shmarray._objects.constructors import empty_shared as empty_shared
    from shmarray._objects.constructors import full as full
    from shmarray._objects.constructors import zeros as zeros
    from shmarray._objects.finding import attach as attach
    from shmarray._objects.finding import get_or_create as get_or_create
    from shmarray._objects.inspection import Info as Info
    from shmarray._objects.inspection import Stats as Stats
    from shmarray._objects.inspection import exists as exists
    from shmarray._objects.inspection import info as info
    from shmarray._objects.inspection import is_shared as is_shared
    from shmarray._objects.inspection import names as names
    from shmarray._objects.inspection import set_keep as set_keep
    from shmarray._objects.inspection import stats as stats
    from shmarray._objects.inspection import unlink as unlink
    from shmarray._objects.inspection import use_count as use_count
    from shmarray._objects.locking import lock as lock
    from shmarray._objects.moving import copy_into as copy_into
    from shmarray._objects.moving import is_pinned as is_pinned
    from shmarray._objects.moving import pin as pin
    from shmarray._objects.moving import record_stream as record_stream
    from shmarray._objects.moving import unpin as unpin
    from shmarray._objects.neighbours import attach_posix as attach_posix
    from shmarray._objects.neighbours import posix_name as posix_name
    from shmarray._objects.references import Ref as Ref
    from shmarray._objects.references import ref as ref
    from shmarray._objects.sharing import share as share
else:
    _EXPORTS = {
        "_arrays.views": "view",
        "_containers.shared_list": "SharedList",
        "_containers.vector": "Vector",
        "_errors": "CudaError DaemonError Error ExistsError FormatError MismatchError NotFoundError "
        "PrivateCopyWarning StoreFullError WaitTimeoutError",
        "_formats.loading": "load",
        "_formats.saving": "save",
        "_objects.constructors": "empty empty_like empty_shared full zeros",
        "_objects.inspection": "Info Stats exists info is_shared names set_keep stats unlink use_count",
        "_objects.finding": "attach get_or_create",
        "_objects.locking": "lock",
        "_objects.moving": "copy_into is_pinned pin record_stream unpin",
        "_objects.neighbours": "attach_posix posix_name",
        "_objects.references": "Ref ref",
        "_objects.sharing": "share",
    }
    _HOMES = {name: module for module, exported in _EXPORTS.items() for name in exported.split()}
    # Not in `__all__`: most need extras.
    _SUBMODULES = ("cuda", "data", "distributed", "sparse", "torch")
    __all__ = list(_HOMES)

    def __getattr__(name):
        if name in _SUBMODULES:
            return _importlib.import_module(f"shmarray.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'shmarray' has no attribute {name!r}")
        found = globals()[name] = getattr(_importlib.import_module(f"shmarray.{_HOMES[name]}"), name)
        return found

    def __dir__():
        return [*__all__, *(name for name in globals() if name.startswith("__"))]


del TYPE_CHECKING

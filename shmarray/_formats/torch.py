"""The files of `torch.save`."""

import io
import pickle
import re
import zipfile
from typing import Any

from shmarray import _extras as extras
from shmarray._errors import FormatError
from shmarray._formats import npz, tables, targets
from shmarray._formats.sources import Contents, Source
from shmarray._interop import adapters
from shmarray._pickling import culprits

# The format before zip archives begins with a pickle of this number, in any protocol.
OLD_MAGIC = re.compile(rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", re.DOTALL)
# In earlier ones a file can run code in spite of `weights_only`: CVE-2025-32434 and CVE-2026-24747.
_FIRST_SAFE = (2, 10)


def is_checkpoint(source: Source) -> bool:
    start = source.read(0, min(source.size, 64))
    return bool(OLD_MAGIC.match(start)) or (start.startswith(npz.MAGICS) and npz.holds_torch(source))


def read(source: Source) -> Contents:
    return Contents({}, lambda _: load(source))


def _check(source: Source) -> None:
    source.request.refuse_mapping(
        "it is a torch checkpoint; load it, and save its tensors as .shmarray or .safetensors"
    )
    if source.request.framework in tables.FRAMEWORKS:
        raise FormatError(f"it is a torch checkpoint, and no table for {source.request.framework}")
    version = extras.require("torch").__version__
    if not source.request.allow_pickle and tuple(map(int, re.findall(r"\d+", version)[:2])) < _FIRST_SAFE:
        raise FormatError(
            f"it is a torch checkpoint, and torch {version} lets such a file run code in spite of `weights_only`; "
            "upgrade torch to 2.10 or later"
        )


def load(source: Source) -> Any:
    _check(source)
    is_plain, request = source.fd is not None and not source.start, source.request
    file = f"/proc/self/fd/{source.fd}" if is_plain else io.BytesIO(source.whole().data)
    with tables.reading():
        try:
            # Mapped if it can be, so that the store has the only copy.
            options = {"weights_only": not request.allow_pickle, "mmap": is_plain and _is_stored(source)}
            obj = request.select(extras.require("torch").load(file, map_location="cpu", **options))
        except pickle.UnpicklingError as error:
            if not is_checkpoint(source):
                raise FormatError("it is no torch checkpoint; leave out `format`") from None
            if request.allow_pickle:
                raise
            found = re.search(r"GLOBAL (\S+)", str(error))
            raise FormatError(
                f"torch's `weights_only` reader refuses it, for {found[1] if found else 'how it was pickled'}. "
                "If you trust the file, call `shmarray.load` with `allow_pickle=True`"
            ) from None
    return _as_arrays(obj, {}) if request.framework == "numpy" else obj


def _is_stored(source: Source) -> bool:
    """torch would map the compressed bytes of an archive that somebody has packed again."""
    if source.read(0, 2) != b"PK":
        return False
    with zipfile.ZipFile(source.file) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise FormatError("it is a TorchScript program; load it with `torch.jit.load`")
        return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())


def _as_arrays(obj: Any, made: dict[int, Any]) -> Any:
    """`made` has the results so far by id, so that what was one object stays one."""
    if id(obj) in made:
        return made[id(obj)]
    if isinstance(obj, dict):
        made[id(obj)] = {}
        made[id(obj)].update((key, _as_arrays(value, made)) for key, value in obj.items())
    elif type(obj) is list:
        made[id(obj)] = []
        made[id(obj)].extend(_as_arrays(item, made) for item in obj)
    elif type(obj) is tuple:
        made[id(obj)] = tuple(_as_arrays(item, made) for item in obj)
    elif adapters.is_tensor(obj):
        made[id(obj)] = targets.one_array(obj, "a NumPy array")
    return made.get(id(obj), obj)


def write(target: targets.Target, obj: Any) -> None:
    try:
        extras.require("torch").save(obj, target)
    except culprits.ERRORS as error:
        raise FormatError(str(culprits.explain(obj, error, "save"))) from error
    except RuntimeError as error:
        # torch reports a full disk as its own failure to end the archive.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None

"""Our own files, which hold any object. docs/format.md describes the format."""

import collections
import functools
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from shmarray._arrays import Array, device_of, dtypes, layout
from shmarray._errors import Error, FormatError, MismatchError
from shmarray._formats import checksums, sources, tables, targets
from shmarray._formats.sources import Contents, Request, Source, Unread
from shmarray._interop import adapters
from shmarray._os.memory import round_up
from shmarray._pickling import culprits, packing, values
from shmarray._store.descriptor import TENSOR

MAGIC = b"\x89SHMARR\n"
VERSION = 2
_WITHOUT_CHECKSUMS = 1
# The magic, the version, the CRC-32 of all that follows it up to the header's end, the header's length, the file's.
_PREFIX = struct.Struct("<8sIIQQ")
_CHECKED_FROM = 16
_LONGEST_HEADER = 2 << 30
_DEEPEST = 64
_ALIGNMENT = 64
_SCRATCH = 1 << 20
_OPTIONS = packing.ELEMENTS_ONLY._replace(is_stored=True)

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Block(msgspec.Struct, omit_defaults=True):
    """An array's elements, in C order. The array is that with its axes permuted, as by `transpose(axes)`."""

    dtype: str | dict[str, Any]
    shape: tuple[_Count, ...]
    # From the start of the data.
    offset: _Count
    axes: tuple[_Count, ...] | None = None
    dims: tuple[str, ...] | None = None


class _Node(msgspec.Struct, omit_defaults=True):
    kind: Literal["array", "tensor", "dict", "ordered", "list", "tuple", "again"]
    block: _Count | None = None
    # For "again": the number of an earlier container, counted in the order in which they end.
    container: _Count | None = None
    # Quoted whole, because Python 3.10 does not resolve a string inside `list[...]`.
    items: "list[_Node]" = []
    keys: list[str | int] = []
    # The `_metadata` of torch's `state_dict`, which `load_state_dict` needs.
    versions: dict[str, dict[str, int]] | None = None


class _Header(msgspec.Struct, omit_defaults=True):
    blocks: list[_Block]
    tree: _Node | None = None
    # Without a tree: the object's class, its pickle, and the block of each of the pickle's arrays.
    type: str = ""
    pickle: bytes = b""
    leaves: list[_Count] = []


_decode = msgspec.msgpack.Decoder(_Header).decode
_CONTAINERS: dict[str, Any] = {"dict": dict, "ordered": collections.OrderedDict, "list": list, "tuple": tuple}
_KINDS: dict[type, Any] = {container: kind for kind, container in _CONTAINERS.items()}


def read(source: Source) -> Contents:
    header, start, version = _read_header(source)
    request, unread = source.request, _check_blocks(source, header, start)
    if version == _WITHOUT_CHECKSUMS:
        return _contents(source, header, unread)
    data_end = header.blocks[-1].offset + unread[-1].nbytes if unread else 0
    if (sums := source.end - checksums.size_of([array.nbytes for array in unread])) < start + data_end:
        raise FormatError("its header leaves no room for its checksums")
    contents = _contents(source, header, checksums.checked(source, sums, unread))
    if request.mode == "r+":
        checksums.clear(source, sums)
    return contents


def _contents(source: Source, header: _Header, unread: list[Unread]) -> Contents:
    request = source.request
    if header.tree is None:
        return _pickled(source, header, unread)
    if request.framework in tables.FRAMEWORKS:
        raise FormatError(f"it holds arrays, and no table for {request.framework}")
    tree = _checked(header.tree, len(unread), 0, [])[0]
    if request.keys is not None:
        if tree.kind not in ("dict", "ordered"):
            raise MismatchError(f"it holds one {tree.kind}, which has no keys")
        by_key, keys = dict(zip(tree.keys, tree.items, strict=True)), request.chosen(tree.keys)
        tree = msgspec.structs.replace(tree, keys=keys, items=[by_key[key] for key in keys])
    wanted: dict[str, Unread] = {}
    for node in _leaves_of(tree, set()):
        assert node.block is not None
        wanted[str(node.block)] = unread[node.block]
        unread[node.block].is_tensor |= _is_tensor(node, request)
    return Contents(
        wanted, functools.partial(_build, tree, header.blocks, request), builds_on_gpu=True, dims=_dims(header)
    )


def _dims(header: _Header) -> tuple[str, ...] | None:
    return None if header.tree is None or header.tree.block is None else header.blocks[header.tree.block].dims


def _read_header(source: Source) -> tuple[_Header, int, int]:
    """And the offset of the data, and the version."""
    magic, version, checksum, length, size = _PREFIX.unpack(prefix := source.read(0, _PREFIX.size))
    if magic != MAGIC:
        raise FormatError(f"it is no .shmarray file: it begins with {magic!r}")
    if version not in (_WITHOUT_CHECKSUMS, VERSION):
        raise FormatError(f"it has version {version} of the format, and the latest here is {VERSION}; upgrade shmarray")
    if length > min(_LONGEST_HEADER, size):
        raise FormatError(f"its header is damaged: it claims {length} of the file's {size} bytes")
    text = source.read(_PREFIX.size, length)
    if zlib.crc32(text, zlib.crc32(prefix[_CHECKED_FROM:])) != checksum:
        raise FormatError("its header is damaged: the checksum is wrong")
    source.require(size)
    # As with .npy, a file object that has several gives them in turn.
    source.end = size
    try:
        return _decode(text), round_up(_PREFIX.size + length, _ALIGNMENT), version
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise FormatError(f"its header is malformed: {error}") from None


def _check_blocks(source: Source, header: _Header, start: int) -> list[Unread]:
    found, end = [], 0
    for number, block in enumerate(header.blocks):
        if (dtype := dtypes.decode(block.dtype)).hasobject or dtype.shape or dtype.kind == "T":
            raise FormatError(f"its array {number} has the dtype {dtype}, which no file can hold")
        try:
            dtypes.encode(dtype)
        except TypeError as error:
            raise FormatError(f"in its array {number}, {error}") from None
        ndim = len(block.shape)
        if (block.axes is not None and sorted(block.axes) != list(range(ndim))) or len(
            block.dims or block.shape
        ) != ndim:
            raise FormatError(f"its array {number} has axes or names that do not fit its shape")
        if block.offset < end or block.offset % _ALIGNMENT:
            raise FormatError(f"its array {number} overlaps the one before, or is not aligned")
        end = block.offset + Unread(block.shape, dtype, lambda *_: None).nbytes
        if start + end > source.end:
            raise FormatError(f"its array {number} lies outside the file")
        found.append(source.array(start + block.offset, block.shape, dtype))
    return found


def _checked(node: _Node, blocks: int, depth: int, ended: list[tuple[_Node, int]]) -> tuple[_Node, int]:
    """The node that it stands for, and how many levels lie below that. `ended` has those of the containers so far."""
    height = 0
    if node.kind == "again":
        if node.container is None or node.container >= len(ended):
            raise FormatError("its tree names a container that it does not have")
        node, height = ended[node.container]
    elif node.kind in ("array", "tensor"):
        if node.block is None or node.block >= blocks or node.items:
            raise FormatError("its tree names an array that it does not have")
    elif node.block is not None or (
        node.kind in ("dict", "ordered") and not len(set(node.keys)) == len(node.keys) == len(node.items)
    ):
        raise FormatError("its tree has a container whose keys and items do not match")
    elif depth <= _DEEPEST:
        items = [_checked(item, blocks, depth + 1, ended) for item in node.items]
        node.items, height = [item for item, _ in items], max((below + 1 for _, below in items), default=0)
        ended.append((node, height))
    if depth + height > _DEEPEST:
        raise FormatError(f"its tree is more than {_DEEPEST} levels deep")
    return node, height


def _leaves_of(node: _Node, seen: set[int]) -> Iterator[_Node]:
    if node.block is not None:
        yield node
    elif id(node) not in seen:
        seen.add(id(node))
        for item in node.items:
            yield from _leaves_of(item, seen)


def _is_tensor(node: _Node, request: Request) -> bool:
    return node.kind == "tensor" if request.framework is None else request.framework == "torch"


def _turned(array: Array, block: _Block) -> Array:
    return array if block.axes is None else array.transpose(block.axes)


def _build(tree: _Node, blocks: list[_Block], request: Request, arrays: dict[str, Array]) -> Any:
    return _build_node(tree, functools.partial(_build_leaf, {}, blocks, request, arrays), {})


def _build_leaf(
    made: dict[tuple[int, bool], Any], blocks: list[_Block], request: Request, arrays: dict[str, Array], node: _Node
) -> Any:
    assert node.block is not None
    if (key := (node.block, _is_tensor(node, request))) not in made:
        array = _turned(arrays[str(node.block)], blocks[node.block])
        made[key] = sources.as_loaded(array, is_tensor=key[1])
    return made[key]


def _build_node(node: _Node, build_leaf: Callable[[_Node], Any], made: dict[int, Any]) -> Any:
    if node.block is not None:
        return build_leaf(node)
    if id(node) in made:
        return made[id(node)]
    items = [_build_node(item, build_leaf, made) for item in node.items]
    built = _CONTAINERS[node.kind](zip(node.keys, items, strict=True) if node.kind in ("dict", "ordered") else items)
    if node.kind == "ordered" and node.versions is not None:
        built._metadata = collections.OrderedDict(node.versions)
    made[id(node)] = built
    return built


def _pickled(source: Source, header: _Header, unread: list[Unread]) -> Contents:
    if not header.pickle or any(leaf >= len(unread) for leaf in header.leaves):
        raise FormatError("its header has neither a tree nor a pickle with its arrays")
    if not (request := source.request).allow_pickle:
        raise FormatError(
            f"it holds a {header.type[:200]!r} with more than arrays in dicts, lists and tuples, and loading that may "
            "run code. If you trust the file, call `shmarray.load` with `allow_pickle=True`"
        )
    if request.framework is not None:
        raise FormatError("it holds a pickled object, which loads as it was saved; leave out `framework`")

    def build(arrays: dict[str, Array]) -> Any:
        leaves = [_turned(arrays[str(leaf)], header.blocks[leaf]) for leaf in header.leaves]
        try:
            return request.select(packing.unpack(header.type, leaves, header.pickle))
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise FormatError(f"its object cannot be rebuilt here: {type(error).__name__}: {error}") from error

    if request.keys is None or request.mode is not None:
        return Contents({str(number): array for number, array in enumerate(unread)}, build)
    # Only the pickle knows which arrays the keys have. Over the file's own pages, the others are never read.
    whole = source.whole()
    offsets = [array.place[1] - source.start for array in unread if array.place is not None]
    views = {
        str(n): np.ndarray(a.shape, a.dtype, whole, at) for n, (a, at) in enumerate(zip(unread, offsets, strict=True))
    }

    def build_and_check(_: object) -> Any:
        used = list(map(layout.byte_range, values.arrays_in(obj := build(views))))
        first, last = layout.byte_range(whole)
        # Nothing tells from which block a class has made a copy.
        has_copies = any(not first <= start <= last for start, stop in used if stop > start)
        for block, view in zip(unread, views.values(), strict=True):
            low, high = layout.byte_range(view)
            if has_copies or any(low < stop and start < high for start, stop in used):
                _read_through(block)
        return obj

    return Contents({}, build_and_check)


def _read_through(block: Unread) -> None:
    scratch = memoryview(bytearray(min(block.nbytes, _SCRATCH)))
    for start in range(0, block.nbytes, _SCRATCH):
        block.read(start, scratch[: block.nbytes - start])


class _Plan:
    """The blocks of a file that is to be written. Tied arrays share one."""

    def __init__(self) -> None:
        self.blocks: list[_Block] = []
        self.arrays: list[Array] = []
        self.size = 0
        self._numbers: dict[object, int] = {}
        # By id: each container's number, and how many levels it has.
        self._containers: dict[int, tuple[int, int]] = {}

    def add(self, array: Array, dims: list[str] | None = None) -> int:
        key = layout.address_of(array), device_of(array), array.shape, array.strides, array.dtype
        if key in self._numbers and array.size:
            return self._numbers[key]
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        is_turned = not array.flags.c_contiguous and (turned := array.transpose(order)).flags.c_contiguous
        axes = tuple(map(order.index, range(array.ndim))) if is_turned else None
        self.arrays.append(stored := turned if is_turned else array)
        offset = round_up(self.size, _ALIGNMENT)
        self.blocks.append(
            _Block(dtypes.encode(array.dtype), stored.shape, offset, axes, tuple(dims) if dims else None)
        )
        self.size, self._numbers[key] = offset + array.nbytes, len(self.blocks) - 1
        return len(self.blocks) - 1

    def node(self, obj: Any, depth: int = 0) -> _Node | None:
        """None if it has more than a tree can."""
        adapter = adapters.ADAPTERS[type(obj)]
        if adapter.stored_as is not None:
            if (array := adapter.bare(obj)) is None:
                return None
            block = self.add(array, None if depth else targets.dims_of(array))
            return _Node("tensor" if adapter.stored_as == TENSOR else "array", block)
        if (kind := _KINDS.get(type(obj))) is None or depth >= _DEEPEST:
            return None
        if id(obj) in self._containers:
            number, height = self._containers[id(obj)]
            return _Node("again", container=number) if depth + height <= _DEEPEST else None
        node, height = _Node(kind, keys=list(obj) if isinstance(obj, dict) else []), 0
        if not all(map(_is_plain_key, node.keys)) or not _take_versions(node, getattr(obj, "__dict__", {})):
            return None
        for value in obj.values() if isinstance(obj, dict) else obj:
            if (item := self.node(value, depth + 1)) is None:
                return None
            node.items.append(item)
            height = max(height, self._containers.get(id(value), (0, 0))[1] + 1)
        self._containers[id(obj)] = len(self._containers), height
        return node


def _is_plain_key(key: object) -> bool:
    if type(key) is str:
        return key.encode(errors="replace").decode() == key
    return type(key) is int and key.bit_length() < 64


def _take_versions(node: _Node, attributes: dict[str, Any]) -> bool:
    try:
        node.versions = msgspec.convert(attributes.get("_metadata"), dict[str, dict[str, int]] | None)
    except msgspec.ValidationError:
        return False
    return attributes.keys() <= {"_metadata"}


def write(target: targets.Target, obj: Any) -> None:
    plan, obj = _Plan(), np.asarray(obj) if isinstance(obj, np.generic) else obj
    if (tree := plan.node(obj)) is not None:
        header = _Header(plan.blocks, tree)
    else:
        try:
            plan, packed = _Plan(), packing.pack(obj, _OPTIONS)
        except culprits.ERRORS as error:
            raise FormatError(str(culprits.explain(obj, error, "save"))) from error
        header = _Header(plan.blocks, None, packed.type, packed.pickle or b"", list(map(plan.add, packed.leaves)))
    text = msgspec.msgpack.encode(header)
    if len(text) > _LONGEST_HEADER:
        raise FormatError(f"it has {len(text)} bytes that are no arrays, and a .shmarray file holds 2 GiB of those")
    start = round_up(_PREFIX.size + len(text), _ALIGNMENT)
    sizes = len(text), start + plan.size + checksums.size_of([array.nbytes for array in plan.arrays])
    checksum = zlib.crc32(text, zlib.crc32(_PREFIX.pack(MAGIC, VERSION, 0, *sizes)[_CHECKED_FROM:]))
    target.write((_PREFIX.pack(MAGIC, VERSION, checksum, *sizes) + text).ljust(start, b"\0"))
    writer = checksums.Writer(target)
    for block, array in zip(plan.blocks, plan.arrays, strict=True):
        target.write(bytes(start + block.offset - target.tell()))
        for data in targets.in_c_order(targets.on_host(array)) if array.nbytes else ():
            writer.write(data)
    writer.finish()

"""Writes to a pandas frame or series whose columns are in the store.

Since its version 3, pandas writes in place only if no other frame refers to the same block, and otherwise copies it.
Left alone, that loses a write whenever a view exists, and lets a copy that outlives its source write to the store. So:

- The frame that was unpickled is the *owner* of its blocks. Its writes reach the store, or raise. The frames that were
  made from it get their own copies first, as pandas promises.
- Any other frame always finds a shared block referred to, and so copies it before a write.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas

from shmarray._arrays import Array, layout, places
from shmarray._interop import private

# Set on the block manager of an owner.
_OWNS = "_shmarray_owns"
# Set on the manager of `owner[columns]`, which may be a copy: a weak reference to the owner's.
_TAKEN_FROM = "_shmarray_taken_from"
_Addresses = tuple[tuple[int, int], ...]
_Refs: Any = private.find(pandas, "_libs.internals.BlockValuesRefs", object)


class _Shared(_Refs):  # type: ignore[misc]
    """Who refers to a block that is in the store."""

    is_writable = is_being_written = False

    def has_reference(self) -> bool:
        return not (self.is_writable and self.is_being_written)


class _Augmented(_Refs):  # type: ignore[misc]
    """Who refers to the result of `+=` on shared columns, which `frame["a"] += 1` assigns next."""

    # For each column of the result, the one that it came from.
    sources: dict[_Addresses, _Addresses]


def _arrays_of(values: Any) -> Iterator[Array]:
    if isinstance(values, pandas.arrays.ArrowExtensionArray):
        buffers = (buffer for chunk in values.__arrow_array__().chunks for buffer in chunk.buffers())
        return (np.frombuffer(buffer, np.uint8) for buffer in buffers if buffer)
    found = values, *(getattr(values, name, None) for name in ("_ndarray", "_data", "_mask", "_left", "_right"))
    return (array for array in found if type(array) is np.ndarray and array.size)


def _addresses_of(values: Any) -> _Addresses:
    return tuple(map(layout.byte_range, _arrays_of(values)))


def _columns_of(manager: Any) -> list[tuple[Any, _Addresses]]:
    """Each column's block and addresses."""
    if manager.ndim == 1:
        return [(manager.blocks[0], _addresses_of(manager.blocks[0].values))]
    return [(manager.blocks[block], _addresses_of(manager.iget_values(at))) for at, block in enumerate(manager.blknos)]


def _sources_of(manager: Any) -> list[_Addresses]:
    """For each column, the shared one that it shows or was taken from, if any. Empty if the frame has none."""
    owner = vars(manager)[_TAKEN_FROM]() if _TAKEN_FROM in vars(manager) else None
    if owner is not None and owner.items.is_unique:
        found = [*_sources_of(owner), ()]
        return [found[at] for at in owner.items.get_indexer(manager.items)] if any(found) else []
    if not any(type(block.refs) is _Shared for block in manager.blocks):
        return []
    return [addresses if type(block.refs) is _Shared else () for block, addresses in _columns_of(manager)]


def _adopt(block: Any) -> bool:
    """Whether the block is in the store. If so, it is marked."""
    arrays = []
    for array in _arrays_of(block.values):
        if (place := places.locate(array)) is None or place.is_in_carrier or place.memory.mode == "c":
            return False
        arrays.append(array)
    if arrays and type(block.refs) is not _Shared:
        block.refs = refs = _Shared(block)
        is_arrow = isinstance(block.values, pandas.arrays.ArrowExtensionArray)
        refs.is_writable = not is_arrow and all(array.flags.writeable for array in arrays)
    return bool(arrays)


def _copy_views(blocks: list[Any]) -> None:
    own = set(map(id, blocks))
    for refs in {block.refs for block in blocks if block.refs.is_writable}:
        for view in [reference() for reference in refs.referenced_blocks]:
            if isinstance(view, pandas.Index):
                view._data, view._references = view._data.copy(), None
                view._reset_cache()
            elif view is not None and id(view) not in own and view.refs is refs:
                view.values, view.refs = view.values.copy(), _Refs(view)
        refs.referenced_blocks = [each for each in refs.referenced_blocks if id(each()) in own]


def _restore(block: Any, before: Iterable[tuple[Any, Any, _Shared]]) -> bool:
    """Whether a block that has been written to is in the store now. For some dtypes, pandas writes to a copy."""
    if _adopt(block):
        return True
    for old, values, refs in before:
        if refs.is_writable and values.dtype == block.dtype and list(old.mgr_locs) == list(block.mgr_locs):
            values[:] = block.values
            block.values, block.refs = values, refs
            refs.add_reference(block)
            return True
    return False


def _write(method: Any, manager: Any, /, *arguments: Any, **options: Any) -> Any:
    """Call a method that changes the manager, or returns the one that replaces it."""
    blocks = manager.blocks
    before = {id(block): (block, block.values, block.refs) for block in blocks if type(block.refs) is _Shared}
    _copy_views([block for block, _, _ in before.values()])
    try:
        # These methods call each other.
        del vars(manager)[_OWNS]
        for _, _, refs in before.values():
            refs.is_being_written = True
        result = method(manager, *arguments, **options)
    finally:
        vars(manager)[_OWNS] = True
        for _, _, refs in before.values():
            refs.is_being_written = False
    written = manager if result is None else result
    changed = [block for block in written.blocks if before.get(id(block), (None, None))[1] is not block.values]
    private_columns = {column for block in changed if not _restore(block, before.values()) for column in block.mgr_locs}
    if lost := [c for block, _, _ in before.values() if private_columns for c in private_columns & {*block.mgr_locs}]:
        manager.blocks = blocks
        for block, values, _ in before.values():
            block.values = values
        if manager.ndim == 2:
            manager._rebuild_blknos_and_blklocs()
        raise _refusal(manager, lost[0])
    vars(written)[_OWNS] = True
    return result


def _refusal(manager: Any, column: Any) -> ValueError:
    what = f"the column {manager.items[column]!r}" if manager.ndim == 2 else "this series"
    return ValueError(
        f"{what} is in shared memory and cannot take this write there: it is read-only, or Arrow's, or would "
        "change its dtype. To write in this process only, use `.copy()` or attach with mode='c'"
    )


def _take(method: Any, manager: Any, /, *arguments: Any, **options: Any) -> Any:
    taken = method(manager, *arguments, **options)
    if taken.ndim == 2 and taken.axes[1].is_(manager.axes[1]):
        vars(taken)[_TAKEN_FROM] = weakref.ref(manager)
    return taken


def _apply(method: Any, manager: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
    if options.get("inplace") or function == "putmask":
        return _write(method, manager, function, *arguments, **options)
    return method(manager, function, *arguments, **options)


def _set_column(method: Any, manager: Any, loc: Any, value: Any, inplace: bool = False, refs: Any = None) -> None:
    is_augmented = type(refs) is _Augmented and isinstance(loc, int | np.integer)
    if is_augmented and refs.sources.get(_addresses_of(value)) == _addresses_of(manager.iget_values(loc)):
        try:
            manager.column_setitem(loc, slice(None), value, inplace_only=True)
        except pandas.errors.LossySetitemError:
            raise _refusal(manager, loc) from None
    elif inplace:
        _write(method, manager, loc, value, True, refs)
    else:
        value, refs = _unshared(value, refs)
        method(manager, loc, value, refs=refs)


def _insert(method: Any, manager: Any, loc: int, item: Any, value: Any, refs: Any = None) -> None:
    method(manager, loc, item, *_unshared(value, refs))


def _unshared(value: Any, refs: Any) -> tuple[Any, Any]:
    """A write to a column that an owner has been given must not reach the column that it came from."""
    return (value.copy(), None) if type(refs) is _Shared else (value, refs)


def _for_owners(cls: Any, name: str, replacement: Callable[..., Any]) -> None:
    method = getattr(cls, name)

    @functools.wraps(method)
    def wrapper(manager: Any, /, *arguments: Any, **options: Any) -> Any:
        if _OWNS in manager.__dict__:
            return replacement(method, manager, *arguments, **options)
        return method(manager, *arguments, **options)

    setattr(cls, name, wrapper)


def _watch_frames(frame_class: Any) -> None:
    set_state, set_attribute, augment = frame_class.__setstate__, frame_class.__setattr__, frame_class._inplace_method

    def __setstate__(frame: Any, state: Any) -> None:
        set_state(frame, state)
        if sum(map(_adopt, frame._mgr.blocks)):
            vars(frame._mgr)[_OWNS] = True

    def __setattr__(frame: Any, name: str, value: Any) -> None:
        # Many changes give the frame a new manager.
        if name == "_mgr" and hasattr(vars(frame).get(name), _OWNS):
            vars(value)[_OWNS] = True
        set_attribute(frame, name, value)

    def _inplace_method(frame: Any, other: Any, operation: Any) -> Any:
        if _OWNS in vars(frame._mgr):
            frame.iloc[:] = operation(frame, other).reindex_like(frame)
            return frame
        sources = _sources_of(frame._mgr)
        augment(frame, other, operation)
        for (block, addresses), source in zip(_columns_of(frame._mgr) if sources else (), sources, strict=True):
            if source and type(block.refs) is not _Shared:
                if type(block.refs) is not _Augmented:
                    block.refs = _Augmented(block)
                    block.refs.sources = {}
                block.refs.sources[addresses] = source
        return frame

    for method in (__setstate__, __setattr__, _inplace_method):
        setattr(frame_class, method.__name__, method)


# Not the public methods: pandas counts the references to a frame in those, to warn of chained assignment.
_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "BaseBlockManager.apply": _apply,
    "BaseBlockManager.setitem": _write,
    "BaseBlockManager.take": _take,
    "BlockManager.column_setitem": _write,
    "BlockManager.insert": _insert,
    "BlockManager.iset": _set_column,
    # It would join the blocks in private memory.
    "BlockManager._consolidate_inplace": lambda method, manager: None,
    "SingleBlockManager.setitem_inplace": _write,
}


def watch() -> None:
    """All of it or none, since a part would lose more writes than pandas does by itself."""
    methods = [f"internals.managers.{path}" for path in _REPLACEMENTS]
    methods.append("generic.NDFrame._inplace_method")
    if _Refs is not object and all(private.find(pandas.core, path) for path in methods):
        _watch_frames(pandas.core.generic.NDFrame)
        for path, replacement in _REPLACEMENTS.items():
            owner, name = path.split(".")
            _for_owners(getattr(pandas.core.internals.managers, owner), name, replacement)

"""Finding arrays that view the same bytes, so that those bytes are stored once."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from shmarray._arrays import Array, layout

Range = tuple[int, int]


class Span(msgspec.Struct):
    """Bytes that are copied as they lie, for arrays that keep their strides."""

    address: int
    size: int
    # By their index in the object. These also keep the bytes alive.
    views: dict[int, Array]
    # Where it is in the new segment, once that is planned.
    offset: int | None = None
    # Whether its arrays may be written to, and so change each other as they did before they were stored.
    is_writable: bool = False

    def is_readonly(self, index: int) -> bool:
        view = self.views[index]
        return not (self.is_writable and view.flags.writeable) or layout.unexpanded(view).size < view.size


def groups(ranges: Sequence[Range]) -> Iterator[tuple[Range, list[int]]]:
    """The indices of the ranges, gathered by overlap, each group with the range that it covers."""
    members: list[int] = []
    start = stop = 0
    for index in sorted(range(len(ranges)), key=ranges.__getitem__):
        low, high = ranges[index]
        if low >= stop:
            if members:
                yield (start, stop), members
            start, members = low, []
        members.append(index)
        stop = max(stop, high)
    if members:
        yield (start, stop), members


def find_spans(arrays: dict[int, Array]) -> dict[int, Span]:
    """By index, the span of each array that takes less room in one."""
    indices, spans = list(arrays), []
    for (start, stop), members in groups(list(map(layout.byte_range, arrays.values()))):
        views = {indices[member]: arrays[indices[member]] for member in members}
        distinct = {index: layout.unexpanded(view) for index, view in views.items()}
        if stop - start < sum(view.nbytes for view in distinct.values()):
            spans.append(Span(start, stop - start, views, is_writable=True))
            continue
        for index, view in distinct.items():
            if view.size < views[index].size:
                packed = view if view.flags.forc else view.copy()
                expanded = np.broadcast_to(packed, views[index].shape)
                spans.append(Span(layout.address_of(packed), packed.nbytes, {index: expanded}))
    return {index: span for span in spans for index in span.views}

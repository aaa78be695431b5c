"""Copies that touch a GPU. They use its copy engines alone, so no kernel is compiled or run."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shmarray._arrays import Array, device_of, layout, memories, places
from shmarray._client import parallel
from shmarray._gpu import captures, driver, release, staging
from shmarray._gpu.driver import LARGEST_PITCH, own_stream, wait_for_stream

# Beyond this many calls to the driver, NumPy rearranges the source more quickly.
_MOST_CALLS = 64
_LARGEST_PATTERN = 1 << 20

# A destination and its source.
Pair = tuple[Array, Array]


class _Axis(NamedTuple):
    length: int
    dst_stride: int
    src_stride: int


class _Plan(NamedTuple):
    """Runs of `width` bytes: one call copies those along `rows`, and there is a call for each index of `rest`."""

    dst: int
    src: int
    width: int
    rows: _Axis
    rest: list[_Axis]

    @property
    def calls(self) -> int:
        return math.prod(axis.length for axis in self.rest)


def resolve_stream(stream: Any, *arrays: Array) -> tuple[int, int]:
    """The handle and the device of CuPy's stream, torch's, or an integer."""
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or handle < 0:
        raise TypeError(f"stream must be CuPy's, torch's, or a handle as an integer, not {stream!r}")
    # Every device's default stream has the same handle. CuPy's has the device -1, for the current one.
    stated = getattr(stream, "device_index", getattr(stream, "device_id", None))
    devices = [device for device in map(device_of, arrays) if device is not None]
    if len(set(devices)) > 1 and driver.current_device() in devices:
        devices = [driver.current_device()]
    for device in (driver.device_of_stream(handle), stated, *devices):
        if device is not None and device >= 0:
            return handle, device
    return handle, driver.device_in_use()


def copy(pairs: Sequence[Pair]) -> None:
    """After all the work that is queued on their devices, and complete on return."""
    for device in {device for pair in pairs for device in map(device_of, pair) if device is not None}:
        captures.wait_for_device(device)
    uploads: dict[int, list[Pair]] = {}
    for dst, src in pairs:
        to, source = device_of(dst), device_of(src)
        device = (source or 0) if to is None else to
        if to is None and not _is_one_run(dst, src):
            dst[...] = _download(src, own_stream(device), device)
        elif (
            source is None and dst.size and _is_one_run(dst, src) and not driver.is_pinned(device, _plan(dst, src).src)
        ):
            uploads.setdefault(device, []).extend(_chunks(dst, src, device))
        else:
            _complete(dst, src, own_stream(device), device)
    for device, chunks in uploads.items():
        _upload(chunks, device)


def _chunks(dst: Array, src: Array, device: int) -> list[Pair]:
    plan = _plan(dst, src)
    to, source = memories.bytes_at(plan.dst, plan.width, dst, device), memories.bytes_at(plan.src, plan.width, src)
    return [(to[at : at + staging.CHUNK], source[at : at + staging.CHUNK]) for at in range(0, len(to), staging.CHUNK)]


def _upload(chunks: list[Pair], device: int) -> None:
    sizes = [len(target) for target, _ in chunks]
    threads = parallel.thread_count(sum(sizes))
    with staging.Upload(device, sizes, threads) as upload:
        parallel.for_each(lambda pair: upload.send(pair[0], functools.partial(np.copyto, src=pair[1])), chunks, threads)


def copy_on(stream: int, device: int, dst: Array, src: Array) -> None:
    """In the stream's order. Both stay alive until it is done."""
    devices = {device_of(dst), device_of(src)} - {None}
    if devices and device not in devices:
        raise ValueError(f"the stream is on cuda:{device}, and neither array is")
    if not devices or (device_of(dst) is None and dst.dtype != src.dtype):
        # The driver would make the host wait too.
        wait_for_stream(stream, device)
        dst[...] = np.array(_download(src, stream, device))
        return
    queue([(dst, src)], stream, device)


def queue(pairs: Sequence[Pair], stream: int, device: int) -> None:
    kept = [dst for dst, _ in pairs]
    try:
        for dst, src in pairs:
            _enqueue(dst, src, stream, device, kept)
    finally:
        release.keep_until_done(kept, device, stream)


def fill(pairs: Sequence[Pair]) -> None:
    """Fill new arrays, each with one of its shape. A single value is sent once, and then doubled on the GPU."""
    copies = []
    for dst, value in pairs:
        if any(value.strides) or not dst.size or not dst.flags.forc or device_of(value) is not None:
            copies.append((dst, value.astype(dst.dtype, copy=False)))
        else:
            _repeat(dst, value.flat[0])
    copy(copies)


def _repeat(dst: Array, element: object) -> None:
    pattern = np.full(min(dst.size, _LARGEST_PATTERN // dst.itemsize), element, dst.dtype).view(np.uint8)
    span, done, device = memories.span_of(dst), len(pattern), device_of(dst) or 0
    _complete(span[:done], pattern, own_stream(device), device)
    while done < len(span):
        step = min(done, len(span) - done)
        _complete(span[done : done + step], span[:step], own_stream(device), device)
        done += step


def _complete(dst: Array, src: Array, stream: int, device: int) -> None:
    kept: list[Array] = []
    try:
        _enqueue(dst, src, stream, device, kept)
    finally:
        wait_for_stream(stream, device)


def _download(src: Array, stream: int, device: int) -> Array:
    """The elements on the host, in the order that they have in memory."""
    if (own := device_of(src)) is None:
        return src
    if own != device:
        wait_for_stream(stream, device)
        captures.wait_for_device(own)
        stream, device = own_stream(own), own
    flips = (*(slice(None, None, -1) if s < 0 else slice(None, None if s else 1) for s in src.strides), ...)
    distinct = src[flips]
    host = np.empty_like(distinct, subok=False)
    try:
        if src.size:
            _run(_plan(host, distinct), stream, device)
    finally:
        wait_for_stream(stream, device)
    return np.broadcast_to(host[flips], src.shape)


def _enqueue(dst: Array, src: Array, stream: int, device: int, kept: list[Array]) -> None:
    """Adds to `kept` what must live until the stream is done."""
    if not dst.size:
        return
    to, source = device_of(dst), device_of(src)
    if to is not None and source is not None and to != source:
        if _is_one_run(dst, src):
            plan = _plan(dst, src)
            kept.append(src)
            with driver.using(device):
                driver.copy_between(plan.dst, to, plan.src, source, plan.width, stream)
        else:
            src = _download(src, stream, device)
            wait_for_stream(stream, device)
            captures.wait_for_device(to)
            _complete(dst, src, own_stream(to), to)
        return
    if _needs_arranging(dst, src):
        arranged = np.empty_like(dst, subok=False)
        wait_for_stream(stream, device)
        arranged[...] = _download(src, stream, device)
        src = arranged
    kept.append(src)
    _run(_plan(dst, src), stream, device)


def _needs_arranging(dst: Array, src: Array) -> bool:
    if dst.dtype != src.dtype or (device_of(dst) == device_of(src) and places.may_overlap(dst, src)):
        return True
    return _plan(dst, src).calls > max(_MOST_CALLS, _plan(dst, dst).calls)


def _is_one_run(dst: Array, src: Array) -> bool:
    return dst.dtype == src.dtype and _plan(dst, src).width == dst.nbytes


def _plan(dst: Array, src: Array) -> _Plan:
    dst_address, src_address, axes = layout.address_of(dst), layout.address_of(src), []
    for length, dst_stride, src_stride in zip(dst.shape, dst.strides, src.strides, strict=True):
        if dst_stride < 0:
            dst_address, src_address = dst_address + (length - 1) * dst_stride, src_address + (length - 1) * src_stride
            dst_stride, src_stride = -dst_stride, -src_stride
        if length > 1:
            axes.append(_Axis(length, dst_stride, src_stride))
    merged = [_Axis(dst.itemsize, 1, 1)]
    for axis in sorted(axes, key=lambda axis: axis.dst_stride):
        last = merged[-1]
        if (axis.dst_stride, axis.src_stride) == (last.length * last.dst_stride, last.length * last.src_stride):
            merged[-1] = last._replace(length=last.length * axis.length)
        else:
            merged.append(axis)
    width, rest = merged[0].length, merged[1:]
    pitched = [axis for axis in rest if all(width <= stride <= LARGEST_PITCH for stride in axis[1:])]
    rows = max(pitched, default=_Axis(1, width, width))
    if pitched:
        rest.remove(rows)
    return _Plan(dst_address, src_address, width, rows, rest)


def _run(plan: _Plan, stream: int, device: int) -> None:
    rows = plan.rows
    with driver.using(device):
        for index in itertools.product(*(range(axis.length) for axis in plan.rest)):
            dst = plan.dst + sum(i * axis.dst_stride for i, axis in zip(index, plan.rest, strict=True))
            src = plan.src + sum(i * axis.src_stride for i, axis in zip(index, plan.rest, strict=True))
            driver.copy_rows(dst, rows.dst_stride, src, rows.src_stride, plan.width, rows.length, stream)

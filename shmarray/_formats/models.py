"""A Hugging Face model: which file in its folder has the weights, and the index of one that is split into shards."""

import contextlib
import fnmatch
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from shmarray._errors import FormatError, MismatchError
from shmarray._formats import safetensors, sources, torch
from shmarray._formats.sources import Contents, Source

_LONGEST_INDEX = 100_000_000
# By format, in the order in which transformers and then diffusers look for them.
_MAIN_FILES = {
    "model.safetensors": "safetensors",
    "model.safetensors.index.json": "safetensors",
    "pytorch_model.bin": "torch",
    "pytorch_model.bin.index.json": "torch",
    "diffusion_pytorch_model.safetensors.index.json": "safetensors",
    "diffusion_pytorch_model.safetensors": "safetensors",
    "diffusion_pytorch_model.bin.index.json": "torch",
    "diffusion_pytorch_model.bin": "torch",
}
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|gguf|onnx)(\.index(\.\w+)?\.json)?")
_SUFFIXES = {"safetensors": re.compile(r"\.safetensors\b"), "torch": re.compile(r"\.(bin|pt|pth|ckpt)\b")}
# What a trainer saves beside the weights.
_NO_WEIGHTS = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state).*")
_SHARD = re.compile(r"-\d+-of-\d+")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Config(msgspec.Struct):
    transformers_weights: str | None = None


def main_file_in(folder: str, names: list[str], format: str | None) -> str | None:
    """The path of the weights or the index that transformers would take."""
    if "config.json" in names and (named := _named_in_config(folder)) is not None:
        return _inside(folder, named)
    for name, its_format in _MAIN_FILES.items():
        if name in names and format in (None, its_format):
            return os.path.join(folder, name)
    return None


def only_file_in(folder: str, names: list[str], format: str | None) -> str | None:
    """One model under another name, such as an adapter. None if the folder has no weights."""
    weights = [name for name in names if _WEIGHTS.fullmatch(name) and not _NO_WEIGHTS.fullmatch(name)]
    # It may have shards, and copies in other formats.
    if len({_SHARD.sub("", name).partition(".")[0] for name in weights}) == 1:
        patterns = [pattern for its_format, pattern in _SUFFIXES.items() if format in (None, its_format)]
        ours = next(filter(None, (list(filter(pattern.search, weights)) for pattern in patterns)), [])
        for found in (fnmatch.filter(ours, "*.json"), ours):
            if len(found) == 1 and not _SHARD.search(found[0]):
                return os.path.join(folder, found[0])
    if weights:
        what = "index or model" + (f" of the format {format!r}" if format else "")
        raise FormatError(f"it has {', '.join(map(repr, weights[:4]))}, and no one {what}; give a file's path")
    return None


def _named_in_config(folder: str) -> str | None:
    with (
        open(os.path.join(folder, "config.json"), encoding="utf-8-sig") as file,
        contextlib.suppress(ValueError, msgspec.ValidationError),
    ):
        return msgspec.convert(json.load(file), _Config).transformers_weights
    return None


def _inside(folder: str, name: str) -> str:
    if os.path.isabs(name) or os.pardir in name.split(os.sep) or "\0" in name:
        raise FormatError(f"{name!r} lies outside the model's folder")
    return os.path.join(folder, name)


def is_index(source: Source) -> bool:
    start = source.read(0, min(source.size, 64))
    return start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{") and b"\0" not in start


def read_index(source: Source) -> Contents:
    try:
        text = source.read(0, min(source.size, _LONGEST_INDEX)).decode("utf-8-sig")
        homes = msgspec.json.decode(text, type=_Index).weight_map
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise FormatError(f"it is text, and no index of safetensors or torch shards: {error}") from None
    if source.path is None:
        raise FormatError("it is an index of shards, which can be found only from its path")
    keys, by_shard = source.request.chosen(homes), dict[str, list[str]]()
    for key in keys:
        by_shard.setdefault(homes[key], []).append(key)
    shards = {}
    for name, its_keys in by_shard.items():
        with _reading_shard(name):
            path, request = _inside(os.path.dirname(source.path), name), source.request._replace(keys=tuple(its_keys))
            shards[name] = sources.open_source(path, source.stack, request)
    found: dict[str, Any] = {}
    is_torch = any(map(torch.is_checkpoint, shards.values()))
    for name, shard in shards.items():
        with _reading_shard(name):
            tensors = torch.load(shard) if is_torch else safetensors.read_tensors(shard, set(by_shard[name]))
            found |= {key: tensors[key] for key in shard.request.chosen(tensors)}
    model = {key: found[key] for key in keys}
    return Contents({}, lambda _: model) if is_torch else Contents(model)


@contextlib.contextmanager
def _reading_shard(name: str) -> Iterator[None]:
    try:
        yield
    except (FormatError, MismatchError, FileNotFoundError) as error:
        problem = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise FormatError(f"of its shard {name!r}, {problem}") from None

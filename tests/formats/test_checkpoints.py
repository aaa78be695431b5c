"""torch's files, a model's folder, and `keys`."""

import argparse
import errno
import io
import json
import os
import struct
import zipfile

import numpy as np
import pytest

import shmarray as sa

torch = pytest.importorskip("torch")


def checkpoint():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)).bfloat16()
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "epoch": 3,
        "sparse": torch.eye(2).to_sparse(),
    }


def repack(path, change=lambda name, data: data, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w", method) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))


def from_a_gpu(name, data):
    if name.endswith("data.pkl"):
        assert b"X\3\0\0\0cpu" in data
    return data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:1") if name.endswith("data.pkl") else data


WAYS = {
    "as it is": lambda path: path,
    "the old format": lambda path: torch.save(torch.load(path), path, _use_new_zipfile_serialization=False) or path,
    "packed again": lambda path: repack(path) or path,
    "from a GPU": lambda path: repack(path, from_a_gpu, zipfile.ZIP_STORED) or path,
    "a file object": lambda path: io.BytesIO(path.read_bytes()),
}


@pytest.mark.filterwarnings("ignore:.*[sS]parse")
@pytest.mark.parametrize("way", WAYS)
def test_a_checkpoint_loads_with_its_ties(tmp_path, peer, way):
    torch.save(saved := checkpoint(), path := tmp_path / "x.pt")
    found = sa.load(WAYS[way](path), name="x")
    torch.testing.assert_close(found["model"], saved["model"], rtol=0, atol=0)
    torch.testing.assert_close(found["optimizer"]["state"], saved["optimizer"]["state"], rtol=0, atol=0)
    assert (found["epoch"], found["sparse"].to_dense().sum(), sa.info("x").file) == (3, 2, None)
    assert found["model"]["0.weight"].data_ptr() == found["model"]["1.weight"].data_ptr()
    path.write_bytes(b"")
    assert peer("sa.attach('x')['model']['1.bias'].tolist()") == saved["model"]["1.bias"].tolist()


def test_keys_numpy_and_a_file_without_tensors(tmp_path):
    torch.save({"a": torch.ones(2), "b": [torch.zeros(1)], "epoch": 3}, path := tmp_path / "x.bin")
    found = sa.load(path, keys=["b"], framework="numpy", format="torch")
    assert (list(found), type(found["b"][0]), sa.load(path, keys=["epoch"])) == (["b"], np.ndarray, {"epoch": 3})


class RunsCode:
    def __reduce__(self):
        return os.getcwd, ()


def test_what_is_unsafe_or_damaged_is_refused(tmp_path, monkeypatch):
    torch.save([torch.ones(2), RunsCode()], path := tmp_path / "x.pt")
    with pytest.raises(sa.FormatError, match="refuses it, for posix.getcwd.*allow_pickle=True"):
        sa.load(path)
    torch.save(torch.ones(2), path)
    with pytest.raises(sa.FormatError, match="cannot be mapped"):
        sa.load(path, mmap=True)
    with pytest.raises(sa.FormatError, match="cut short"):
        sa.load(io.BytesIO(path.read_bytes()[:-50]))
    for version in ("2.5.1+cu124", "2.9.1"):
        monkeypatch.setattr(torch, "__version__", version)
        with pytest.raises(sa.FormatError, match="upgrade torch to 2.10"):
            sa.load(path)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
def test_a_folder_that_transformers_has_saved(tmp_path, shard_size, mmap):
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    model.save_pretrained(tmp_path / "blobs", max_shard_size=shard_size)
    # As in the hub's cache.
    (folder := tmp_path / "snapshot").mkdir()
    for file in (tmp_path / "blobs").iterdir():
        (folder / file.name).symlink_to(file.rename(tmp_path / "blobs" / str(hash(file.name))))
    torch.testing.assert_close(sa.load(folder, framework="torch", mmap=mmap), dict(model.state_dict()), rtol=0, atol=0)
    if shard_size == "2KB":
        homes = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        (folder / next(file for file in homes.values() if file != homes["wte.weight"])).unlink()
        assert list(sa.load(folder, keys=["wte.weight"], mmap=mmap)) == ["wte.weight"]
        (folder / "model.safetensors.index.json").unlink()
        with pytest.raises(sa.FormatError, match="no one index"):
            sa.load(folder)


@pytest.mark.parametrize("extension", ["npz", "safetensors", "dgl", "shmarray"])
def test_only_the_keys_are_read(tmp_path, extension):
    sa.save(path := tmp_path / f"x.{extension}", {"a": np.ones(2), "large": np.ones(1 << 20), "b": np.zeros(1)})
    held = sa.load(path, keys=iter(["b", "a"]))
    assert (list(held), sa.stats().nbytes < 20_000) == (["b", "a"], True)
    with pytest.raises(sa.MismatchError, match=f"x.{extension}.*no key or column 'c'"):
        sa.load(path, keys=["c"])
    with pytest.raises(TypeError, match="must be a list"):
        sa.load(path, keys="a")
    sa.save(tmp_path / "one.npy", held["a"])
    with pytest.raises(sa.MismatchError, match="no keys"):
        sa.load(tmp_path / "one.npy", keys=["a"])


@pytest.mark.parametrize(("file", "format"), [("x.pt", None), ("x.pth", None), ("x.ckpt", "torch")])
def test_a_checkpoint_is_saved_as_torch_saves_it(tmp_path, file, format):
    state = checkpoint() | {"args": argparse.Namespace(lr=0.1)}
    sa.save(path := tmp_path / file, sa.share(state), format=format)
    with pytest.raises(sa.FormatError, match=r"argparse.Namespace"):
        sa.load(path)
    with pytest.raises(sa.FormatError, match=r"cannot save dict\['hook'\]"):
        sa.save(path, {"hook": lambda: None}, format=format)
    for found in (torch.load(path, weights_only=False), sa.load(path, allow_pickle=True, name="x")):
        torch.testing.assert_close(found["model"], state["model"])
        assert (
            found["args"].lr == 0.1 and found["model"]["0.weight"].data_ptr() == found["model"]["1.weight"].data_ptr()
        )
    assert sa.is_shared(found)


def test_a_full_disk_is_the_error_when_a_checkpoint_is_saved():
    with pytest.raises(OSError) as caught:
        sa.save("/dev/full", torch.ones(1 << 20), format="torch")
    assert caught.value.errno == errno.ENOSPC


def test_what_a_checkpoint_has_many_times_is_converted_once(tmp_path):
    nested = [torch.ones(1)]
    for _ in range(30):
        nested = [nested, nested]
    torch.save(nested, tmp_path / "x.pt")
    found = sa.load(tmp_path / "x.pt", framework="numpy")
    assert found[0] is found[1]


def write_model(folder, name, value):
    weights = {"a": torch.full((2,), value), "b": torch.full((3,), value)}
    if name.endswith(".json"):
        stem, extension = name.split(".")[:2]
        homes = {key: f"{stem}-0000{number}-of-00002.{extension}" for number, key in enumerate(weights, 1)}
        (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    else:
        homes = dict.fromkeys(weights, name)
    for file in set(homes.values()):
        part = {key: weights[key] for key in weights if homes[key] == file}
        sa.save(folder / file, part, format="safetensors" if file.endswith("safetensors") else "torch")


@pytest.mark.parametrize(
    "files",
    [
        ["pytorch_model.bin", "value_head.safetensors"],
        ["pytorch_model.bin.index.json", "adapter_model.safetensors"],
        ["model.safetensors.index.json", "pytorch_model.bin", "consolidated.safetensors"],
        ["model.safetensors", "model.safetensors.index.json", "model.fp16.safetensors"],
        ["diffusion_pytorch_model.bin", "diffusion_pytorch_model.fp16.safetensors"],
        ["adapter_model.safetensors", "adapter_model.bin", "training_args.bin", "optimizer.pt"],
        ["weights.safetensors.index.json"],
    ],
    ids=" ".join,
)
def test_a_folder_gives_the_model_that_transformers_would_choose(tmp_path, files):
    for value, name in enumerate(files):
        write_model(tmp_path, name, value)
    found = sa.load(tmp_path, framework="torch", name="model")
    assert {key: tensor.tolist() for key, tensor in found.items()} == {"a": [0, 0], "b": [0, 0, 0]}
    assert sa.is_shared(found) and list(sa.load(tmp_path, keys=["b"])) == ["b"]


def test_a_folder_may_name_its_weights_and_is_refused_if_they_are_in_doubt(tmp_path):
    for value, name in enumerate(["model.ckpt", "value_head.safetensors"]):
        write_model(tmp_path, name, value)
    with pytest.raises(sa.FormatError, match="'model.ckpt', 'value_head.safetensors'.*give a file's path"):
        sa.load(tmp_path)
    write_model(tmp_path, "model.safetensors", 2)
    (tmp_path / "config.json").write_text('{"transformers_weights": "value_head.safetensors", "limit": Infinity}')
    assert sa.load(tmp_path)["a"].tolist() == [1, 1]


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin.index.json"])
def test_a_git_lfs_pointer_says_what_to_run(tmp_path, name):
    write_model(tmp_path, name, 0)
    pointer = max(file for file in tmp_path.iterdir() if file.suffix != ".json")
    pointer.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    for file, format in ((tmp_path, None), (pointer, "safetensors")):
        with pytest.raises(sa.FormatError, match="run `git lfs pull`"):
            sa.load(file, format=format)


def write_unpadded(path, tensors):
    """As early releases of the library wrote. The data begins at an odd offset."""
    header, data = {}, b""
    for key, (dtype, shape, raw) in tensors.items():
        header[key], data = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data + raw)]}, data + raw
    text = json.dumps(header).encode()
    text += b" " * ((1 - len(text)) % 4)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


@pytest.mark.parametrize("mode", ["r", "c"])
def test_only_unaligned_tensors_are_copied_from_a_mapped_file(tmp_path, mode):
    floats = "F32", [2], np.array([1, 2], "f4").tobytes()
    write_unpadded(path := tmp_path / "x.safetensors", {"odd": floats, "bytes": ("U8", [3], b"abc"), "even": floats})
    found = sa.load(path, mmap=True, mode=mode, framework="torch", name="x")
    assert [tensor.tolist() for tensor in found.values()] == [[1, 2], [97, 98, 99], [1, 2]]
    assert all(tensor.data_ptr() % tensor.itemsize == 0 for tensor in found.values())
    sa.load(path, mmap=True, mode="r+")["odd"].view("u1")[:] = 0
    with open(path, "r+b") as file:
        file.seek(-4, os.SEEK_END), file.write(bytes(4))
    assert (found["odd"].tolist(), found["even"].tolist()) == ([1, 2], [1, 0])
    with pytest.raises(sa.FormatError, match="aligned, and writes to copies"):
        sa.load(path, mmap=True, mode="r+", framework="torch")


@pytest.mark.parametrize("mode", ["r", "c"])
def test_writes_to_such_copies_stay_private_too(tmp_path, mode):
    write_unpadded(path := tmp_path / "x.safetensors", {"odd": ("F32", [1], bytes(4))})
    found = sa.load(path, mmap=True, mode=mode, framework="torch", name="x")
    found["odd"] += 1
    sa.attach("x")["odd"].add_(2)
    assert (found["odd"].item(), sa.attach("x")["odd"].item()) == (1, 0)


def test_keys_can_leave_out_a_tensor_of_an_unknown_type(tmp_path):
    write_unpadded(path := tmp_path / "x.safetensors", {"packed": ("F4", [6], b"abc"), "plain": ("U8", [1], b"\7")})
    (index := tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"plain": "x.safetensors"}}')
    assert sa.load(path, keys=["plain"])["plain"] == sa.load(index)["plain"] == 7
    with pytest.raises(sa.FormatError, match="'packed' has the type 'F4'"):
        sa.load(path)


def test_the_only_model_in_a_folder_may_be_a_checkpoint(tmp_path):
    for name in ("adapter_model.bin", "training_args.bin"):
        torch.save({name: torch.ones(1)}, tmp_path / name)
    assert list(sa.load(tmp_path)) == ["adapter_model.bin"]
    sa.save(tmp_path / "adapter_model.safetensors", {"w": np.ones(1)})
    assert (list(sa.load(tmp_path)), list(sa.load(tmp_path, format="torch"))) == (["w"], ["adapter_model.bin"])
    (tmp_path / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(sa.FormatError, match="pytorch_model.bin': it is a Git LFS pointer"):
        sa.load(tmp_path)


def test_another_format_is_not_blamed_on_weights_only(tmp_path):
    np.save(path := tmp_path / "x.npy", np.ones(1))
    with pytest.raises(sa.FormatError, match="no torch checkpoint"):
        sa.load(path, format="torch")


def test_saving_a_tensor_onto_its_own_file_loses_no_later_write(tmp_path):
    np.save(path := tmp_path / "x.npy", np.zeros(2))
    sa.save(path, tensor := sa.load(path, mmap=True, mode="r+", framework="torch"))
    tensor[0] = 5
    assert np.load(path)[0] == 5

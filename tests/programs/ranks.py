"""Run on 4 ranks, two to a store. With no argument, under torchrun, it checks every case in which nobody dies."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
import torch.distributed as dist

import shmarray as sa
from shmarray.distributed import _ranks, get_or_create

RANK = int(os.environ["RANK"])
os.environ["SHMARRAY_STORE"] = f"host-{RANK // 2}"
MIB = 1 << 20


def gathered(item):
    dist.all_gather_object(items := [None] * 4, item)
    return items


def memory(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def one_rank_builds_and_each_store_gets_one_copy():
    # Not the peak so far, which would hide growth below it.
    calls, before = [], memory("VmRSS")

    def factory():
        calls.append(RANK)
        features = sa.empty(32 * MIB + 3, "i8")
        features[:] = 5
        matrix = sa.sparse.Matrix(scipy.sparse.eye_array(3, format="csr"))
        matrix.as_format("coo")
        return {"features": features, "paths": sa.SharedList(["é", "b"]), "w": torch.ones(2).bfloat16(), "m": matrix}

    value = get_or_create("data", factory, version="1", mode="r")
    assert (value["features"].sum(), value["paths"], value["w"].tolist()) == (5 * (32 * MIB + 3), ["é", "b"], [1, 1])
    # The builder has it mapped twice, which counts twice.
    assert RANK == 0 or memory("VmHWM") - before < 1.1 * value["features"].nbytes
    assert (value["m"].as_format("coo").nnz, value["features"].flags.writeable) == (3, False)
    ids = gathered(sa.info("data").id)
    assert (gathered(calls), ids[0] == ids[1] != ids[2] == ids[3]) == ([[0], [], [], []], True)
    assert sa.stats().nbytes < 1.1 * value["features"].nbytes
    dist.barrier()


def hosts_that_have_the_version_receive_nothing():
    held = sa.share(np.full(3, RANK // 2), name="x", version=str(RANK // 2)) if RANK % 2 else None
    dist.barrier()
    with pytest.raises(sa.MismatchError, match="versions"):
        get_or_create("x", lambda: 1 / 0)
    before = sa.info("x").id
    dist.barrier()
    value = get_or_create("x", lambda: 1 / 0, version="1", keep=True)
    assert (value.tolist(), gathered(sa.info("x").id == before)) == ([1] * 3, [False, False, True, True])
    assert sa.info("x").keep is True
    dist.barrier()
    if held is not None:
        sa.unlink("x")


def a_mapped_file_arrives_on_a_host_that_lacks_the_file():
    path = Path(os.environ["SHMARRAY_DIR"], "mapped.npy")

    def factory():
        np.save(path, np.arange(5000))
        return {"a": sa.load(path, mmap=True)}

    value = get_or_create("mapped", factory)
    if RANK == 0:
        path.unlink()
    dist.barrier()
    assert RANK < 2 or sa.attach("mapped", mode="c")["a"].tolist() == value["a"].tolist() == list(range(5000))
    dist.barrier()


def a_failure_is_raised_on_every_rank():
    with pytest.raises(KeyError, match="missing"):
        get_or_create("y", lambda: {}["missing"])
    with pytest.raises(ValueError, match="different names"):
        get_or_create(f"y{RANK}", list)
    with pytest.raises(TypeError, match="Vector"):
        get_or_create("y", lambda: sa.Vector(int), keep=True)
    with pytest.raises(RuntimeError if RANK else SystemExit, match="no data"):
        get_or_create("y", lambda: sys.exit("no data"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(sa.StoreFullError):
        patch.setenv("SHMARRAY_STORE", f"limited-{RANK // 2}")
        patch.setenv("SHMARRAY_CAPACITY", "1MiB" if RANK >= 2 else "1GiB")
        get_or_create("z", lambda: np.ones(MIB))


def a_private_write_is_not_sent():
    if RANK == 0:
        held = sa.share(torch.zeros(3), name="t"), sa.attach("t", mode="r")
        held[1].add_(7)
    assert get_or_create("t", list).tolist() == [0, 0, 0]


def a_group_needs_only_its_members():
    group = dist.new_group([1, 2])
    if RANK in (1, 2):
        assert get_or_create("pair", lambda: np.array(RANK), group=group) == 1


def survive(victim, moment):
    """Stay alive after the error, so that nobody is freed by another's exit."""

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    os.environ["SHMARRAY_STORE"] = f"host-{RANK}"
    if victim == RANK and moment == "relay":
        _ranks.Ranks.relay = die
    dist.barrier()
    with pytest.raises(RuntimeError, match=f"rank {victim} died") as kept:
        get_or_create("x", die if moment == "factory" else lambda: np.ones(9 * MIB))
    print("raised", RANK > 0 and sa.stats().segments > 0 and kept.value, flush=True)
    sys.stdin.read()
    os._exit(0)


dist.init_process_group("gloo", os.environ.get("INIT_METHOD"), world_size=4, rank=RANK)
if sys.argv[1:]:
    survive(int(sys.argv[1]), sys.argv[2])
one_rank_builds_and_each_store_gets_one_copy()
hosts_that_have_the_version_receive_nothing()
a_failure_is_raised_on_every_rank()
a_private_write_is_not_sent()
a_mapped_file_arrives_on_a_host_that_lacks_the_file()
a_group_needs_only_its_members()
dist.barrier()
dist.destroy_process_group()
print("passed\n", end="")

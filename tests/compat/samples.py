"""One of everything that a pickle of ours can name, with the check that it arrived whole.

As a program, it writes the golden files.
"""

import base64
import functools
import importlib.util
import json
import os
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np

import shmarray as sa
from shmarray._pickling import moved

CALLS = ("attach", "copy_into", "exists", "load", "lock", "posix_name", "ref", "save", "share", "view", "zeros")


def has(library):
    return importlib.util.find_spec(library) is not None


def make():
    """Pickles by label. The values behind them are kept, each under a name."""
    array = sa.share(np.arange(6).reshape(2, 3), name="array", keep=True)
    shared = {
        "view": array[::-1, 1],
        "object": sa.share({"part": array, "own": np.ones(2), "text": "é"}, name="object", keep=True),
        "list": sa.SharedList(["a", b"b", np.arange(2)], name="list", keep=True),
        "vector": sa.Vector("int32", name="vector", keep=True),
    }
    shared["vector"].extend([1, 2])
    if has("scipy"):
        import scipy.sparse

        shared["matrix"] = sa.sparse.Matrix(scipy.sparse.csr_array(np.eye(2)), name="matrix", keep=True)
    if has("torch"):
        import torch

        shared["tensors"] = sa.share([torch.arange(3), torch.ones(1, dtype=torch.bfloat16)], name="tensors", keep=True)
    cache = sa.data.cached([np.full(2, 7)], "cache", keep=True)
    cache[0]
    calls = [functools.partial(getattr(sa, name)) for name in CALLS]
    sa.share(calls, name="calls", keep=True)
    others = {
        "cache": cache,
        "calls": calls,
        "info": sa.info("array"),
        "error": sa.NotFoundError("why"),
        "loader": sa.data.DataLoader(range(4), 2),
        **({"torch loader": sa.torch.DataLoader(range(4), 2)} if has("torch") else {}),
    }
    return {
        **{f"{label}, by reference": bytes(ForkingPickler.dumps(obj)) for label, obj in shared.items()},
        **{f"{label}, as a Ref": pickle.dumps(sa.ref(obj), 4) for label, obj in shared.items()},
        **{f"{label}, by value": pickle.dumps(obj, 4) for label, obj in (shared | others).items()},
    }


CHECKS = {
    "view": lambda view: view.tolist() == [4, 1],
    "object": lambda obj: (obj["part"].sum(), obj["own"].tolist(), obj["text"]) == (15, [1, 1], "é"),
    "list": lambda items: (type(items), items[:2], items[2].tolist()) == (sa.SharedList, ["a", b"b"], [0, 1]),
    "vector": lambda vector: (type(vector), vector.dtype, list(vector)) == (sa.Vector, "int32", [1, 2]),
    "matrix": lambda matrix: matrix.as_format("coo").toarray().tolist() == [[1, 0], [0, 1]],
    "tensors": lambda tensors: [tensor.tolist() for tensor in tensors] == [[0, 1, 2], [1]],
    "cache": lambda cache: cache[0].tolist() == [7, 7] and sa.use_count("cache") > 0,
    "calls": lambda calls: [call.func for call in calls] == [getattr(sa, name) for name in CALLS],
    "info": lambda info: (type(info), info.name, info.shape) == (sa.Info, "array", (2, 3)),
    "error": lambda error: (type(error), str(error)) == (sa.NotFoundError, "why"),
    "loader": lambda loader: [batch.tolist() for batch in loader] == [[0, 1], [2, 3]],
}
CHECKS["torch loader"] = CHECKS["loader"]
NEEDS = {"matrix": "scipy", "tensors": "torch", "torch loader": "torch"}


def check(pickles):
    """Returns how many were checked."""
    wanted = [label for label in pickles if has(NEEDS.get(label.partition(",")[0], "numpy"))]
    for label in wanted:
        kind, route = label.split(", ")
        # Only a store or a file of ours can hold the others.
        obj = (moved if route == "by reference" or kind == "calls" else pickle).loads(pickles[label])
        obj = obj.get() if route == "as a Ref" else obj
        assert CHECKS[kind](obj), label
        assert route == "by value" or sa.is_shared(obj), label
    for name in sa.names():
        assert name in ("array", "cache") or not has(NEEDS.get(name, "numpy")) or CHECKS[name](sa.attach(name)), name
    return len(wanted)


if __name__ == "__main__":
    stem, made = sys.argv[1], {label: base64.b64encode(data).decode() for label, data in make().items()}
    path = f"{os.environ['SHMARRAY_DIR']}/shmarray-{os.geteuid()}-default"
    subprocess.run([sys.executable, "-m", "shmarray", "daemon", "stop"], check=True)
    subprocess.run(["tar", "--sparse", "--exclude=daemon.*", "-czf", f"{stem}.tar.gz", "-C", path, "."], check=True)
    with open(f"{stem}.json", "w") as file:
        json.dump({"store": path, "pickles": made}, file, indent=1)

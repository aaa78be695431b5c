"""Loads a safetensors file that is larger than a container's /dev/shm, and has another process read it."""

import subprocess
import sys
import tempfile

import numpy as np

import shmarray as sa

weights = {f"layer.{index}": np.full((2048, 4096), index, "f4") for index in range(3)}
with tempfile.TemporaryDirectory() as folder:
    sa.save(f"{folder}/model.safetensors", weights)
    model = sa.load(f"{folder}/model.safetensors", name="model")
code = "import shmarray as sa; print([float(weight.mean()) for weight in sa.attach('model').values()])"
assert subprocess.check_output([sys.executable, "-c", code]) == b"[0.0, 1.0, 2.0]\n"
print("loaded and attached", sa.info(model).nbytes, "bytes of safetensors")

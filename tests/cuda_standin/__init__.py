"""Builds the stand-in for NVIDIA's driver against NVIDIA's own header."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def _missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the stand-in for the CUDA driver needs {what}")


def build(folder):
    places = [f"{entry}/nvidia/{version}/include" for entry in sys.path for version in ("cu13", "cuda_runtime")]
    headers = [place for place in (*places, "/usr/local/cuda/include") if Path(place, "cuda.h").exists()]
    if not headers:
        _missing("cuda.h, which `pip install nvidia-cuda-runtime` brings")
    if not (compiler := shutil.which("cc") or shutil.which("gcc")):
        _missing("a C compiler")
    flags = ["-O1", "-g", "-Wall", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1", f"-I{headers[0]}"]
    subprocess.run([compiler, *flags, Path(__file__).with_name("libcuda.c"), "-o", folder / "libcuda.so.1"], check=True)
    return folder

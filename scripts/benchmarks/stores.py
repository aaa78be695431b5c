"""Each peer's way to share and to attach an array, as its own documentation has it."""

import contextlib
import os
import subprocess
import tempfile
import time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import SharedArray
import torch
import vineyard
import vineyard.bdist

import shmarray as sa


class Shmarray:
    def share_and_drop(self, source):
        sa.share(source)

    def settle(self):
        """Returns once the daemon has dealt with every drop, so that its work is counted too."""
        sa.stats()

    @contextlib.contextmanager
    def published(self, source):
        # Kept but not held, so that each attach makes a new mapping.
        sa.share(source, name="published", keep=True)
        yield lambda use: use(sa.attach("published"))
        sa.unlink("published")


class Stdlib:
    def share(self, source):
        segment = SharedMemory(create=True, size=source.nbytes)
        np.ndarray(source.shape, source.dtype, segment.buf)[:] = source
        segment.close()
        return segment

    def share_and_drop(self, source):
        self.share(source).unlink()

    @contextlib.contextmanager
    def published(self, source):
        made = self.share(source)

        def attach(use):
            segment = SharedMemory(made.name)
            use(np.ndarray(source.shape, source.dtype, segment.buf))
            segment.close()

        yield attach
        made.unlink()


class SharedArrays:
    NAME = f"shm://shmarray-benchmark-{os.getpid()}"

    def share_and_drop(self, source):
        SharedArray.create(self.NAME, source.shape, source.dtype)[:] = source
        SharedArray.delete(self.NAME)

    @contextlib.contextmanager
    def published(self, source):
        SharedArray.create(self.NAME, source.shape, source.dtype)[:] = source
        yield lambda use: use(SharedArray.attach(self.NAME))
        SharedArray.delete(self.NAME)


class Torch:
    def share_and_drop(self, source):
        torch.from_numpy(source).share_memory_()


class Vineyard(contextlib.ExitStack):
    """With a server of its own, which listens on a Unix socket and nowhere else."""

    def __enter__(self):
        self.socket = str(Path(self.enter_context(tempfile.TemporaryDirectory()), "socket"))
        program = Path(vineyard.bdist.__file__).with_name("vineyardd")
        command = [program, "--meta=local", "--norpc", "--size=4Gi", f"--socket={self.socket}"]
        server = self.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        self.callback(server.kill)
        while not os.path.exists(self.socket):
            assert server.poll() is None, "vineyardd did not start"
            time.sleep(0.01)
        self.client = vineyard.connect(self.socket)
        self.callback(self.client.close)
        return self

    def share_and_drop(self, source):
        self.client.delete(self.client.put(source))

    @contextlib.contextmanager
    def published(self, source):
        stored = self.client.put(source, persist=True, name="published")
        yield lambda use: use(self.client.get(name="published"))
        self.client.delete(stored)

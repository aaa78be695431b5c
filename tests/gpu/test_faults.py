"""A creator of GPU arrays, struck after each of its system calls.

This process only forks: it could not once it had used CUDA.
"""

import itertools

import pytest

import shmarray as sa
from tests.gpu.gpu import IS_STANDIN, new_peer
from tests.programs.faults import DATA, Role, send_signal
from tests.support import PeerError, wait_until


class GpuCreator(Role):
    def __init__(self):
        self.reader = new_peer()
        # It keeps the daemon's GPU worker from being started anew at each moment.
        self.reader("steady = sa.zeros(1, device='cuda', name='steady')")
        self.used = self.reader("used_bytes()")

    def act(self):
        sa.share(DATA, name="x", device="cuda")

    def bystand(self):
        try:
            assert self.reader("host(sa.attach('x')).tolist()") == DATA.tolist()
        except PeerError as error:
            assert "NotFoundError" in str(error)

    def check(self):
        assert self.reader("sa.names(), sa.stats().segments") == (["steady"], 1)
        # Other programs may use a real GPU meanwhile.
        wait_until(lambda: not IS_STANDIN or self.reader("used_bytes()") == self.used, "the device memory to return")


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
def test_a_creator_struck_at_any_moment_leaks_nothing_and_names_no_partial_array(fault):
    # Once, rather than in each victim.
    import cupy  # noqa: F401

    role = GpuCreator()
    for moment in itertools.count():
        struck = send_signal(role, moment, fault)
        role.check()
        if not struck:
            break
    assert moment > 10

import contextlib
import os
import subprocess
import sys

import numpy as np
import pytest

import shmarray as sa
from tests.support import PROGRAMS, torchrun


def test_two_stores_of_two_ranks():
    assert torchrun(4, PROGRAMS / "ranks.py").split() == ["passed"] * 4


@pytest.mark.parametrize(("victim", "moment"), [(0, "factory"), (1, "relay")])
def test_a_dead_rank_is_an_error_on_all_the_others_and_leaves_no_name(tmp_path, victim, moment):
    """Without torchrun, which would end the others itself."""
    command = [sys.executable, PROGRAMS / "ranks.py", str(victim), moment]
    settings = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "INIT_METHOD": f"file://{tmp_path}/meeting"}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(4):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            ranks.append(stack.enter_context(subprocess.Popen(command, env={**settings, "RANK": str(rank)}, **pipes)))
            stack.callback(ranks[-1].kill)
        assert [rank.stdout.readline() for rank in ranks] == ["raised False\n" * (n != victim) for n in range(4)]


def test_without_a_process_group_it_is_the_local_call():
    assert sa.info(sa.distributed.get_or_create("x", lambda: np.ones(2))).name == "x"

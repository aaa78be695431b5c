"""Fault by moment: each role is struck at every step of its protocol. The programs hold the checks."""

import sys

import pytest

from tests import core_builds
from tests.support import ROOT, UNDER_A_SHELL, python, run

ROLES = [
    "Creator",
    "SmallCreator",
    "NameHeir",
    "Attacher",
    "Sender",
    "Receiver",
    "Builder",
    "LockOwner",
    "LockWaiter",
    "Packer",
    "RowAppender",
    "Appender",
    "StringMover",
    "CacheWriter",
    "FileLoader",
    "Saver",
    "FileMapper",
    "DiskCacheWriter",
    "PosixNamer",
    "Putter",
    "Overtaken",
    "Getter",
    "Relay",
    "Publisher",
    "Subscriber",
    "DictWriter",
    "DictReader",
    "EventSetter",
    "PermitOwner",
    "Party",
    "Actor",
]
CORE_ROLES = ["SmallCreator", "NameHeir", "Attacher", "Builder", "LockOwner", "LockWaiter", "RowAppender"]
CORE_ROLES += ["Putter", "Overtaken", "Getter", "Relay", "Publisher", "Subscriber"]
CORE_ROLES += ["DictWriter", "Evictor", "DictReader", "PermitOwner", "Actor"]
FAULTS = ["SIGKILL", "SIGSTOP", "KeyboardInterrupt", "Handler"]


def moments(program, *arguments):
    return int(run(*UNDER_A_SHELL, sys.executable, "-m", f"tests.programs.{program}", *arguments, cwd=ROOT).stdout)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("role", ROLES)
def test_a_client_struck_at_any_moment_leaks_and_breaks_nothing(role, fault):
    assert moments("faults", role, fault) > 5


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("role", CORE_ROLES)
def test_a_client_struck_at_any_step_of_the_core_leaks_and_breaks_nothing(role, fault):
    assert moments("core_faults", core_builds.with_fault_points(), role, fault) > 5


# The daemon takes Ctrl-C as SIGINT, and leaves between two requests.
@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP", "SIGINT"])
def test_a_daemon_struck_at_any_moment_fails_no_call(fault):
    assert moments("daemon_faults", fault) > 25


def test_ctrl_c_at_random_in_a_threaded_copy_leaks_nothing():
    left = python("""
        import random, time
        random.seed(0)
        source, interrupts = np.ones(1_500_000), 0
        sa.share(source)
        start = time.perf_counter(); sa.share(source); span = time.perf_counter() - start
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        # Python drops, and reports, an interrupt that lands in the threading module's weakref callback.
        sys.unraisablehook = lambda _: None
        for _ in range(400):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, span))
                sa.share(source)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
        print(interrupts > 20, sa.stats().segments)
    """)
    assert left == "True 0"

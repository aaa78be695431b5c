"""Real processes against a model of names and holders."""

import dataclasses
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import shmarray as sa
from tests.support import ROOT, PeerError, kill, run

NAMES = st.sampled_from(["a", "b/c"])
PEERS = st.integers(0, 2)


@dataclasses.dataclass(eq=False)
class Value:
    number: int
    keep: bool = False
    holders: set = dataclasses.field(default_factory=set)
    tickets: list = dataclasses.field(default_factory=list)


def test_the_store_follows_the_model(new_peer):
    def start():
        peer = new_peer()
        peer("held = {}\ndef hold(a): held[a.item()] = a; return a.item()")
        return peer

    peers, numbers = [start() for _ in range(3)], itertools.count()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.values, self.names = [], {}

        def forget_the_dead(self):
            kept = [value for value in self.names.values() if value.keep]
            self.values = [value for value in self.values if value.holders or value.tickets or value in kept]
            self.names = {name: value for name, value in self.names.items() if value in self.values}

        def publish(self, peer, name, number, keep):
            self.names[name] = Value(number, keep, {peer})
            self.values.append(self.names[name])

        @rule(peer=PEERS, name=NAMES, keep=st.booleans(), replace=st.booleans())
        def share(self, peer, name, keep, replace):
            number = next(numbers)
            code = f"hold(sa.share(np.array({number}), name={name!r}, keep={keep}, replace={replace}))"
            if name in self.names and not replace:
                with pytest.raises(PeerError, match="ExistsError"):
                    peers[peer](code)
            else:
                self.publish(peer, name, peers[peer](code), keep)

        @rule(peer=PEERS, name=NAMES)
        def get_or_create(self, peer, name):
            number = next(numbers)
            found = peers[peer](f"hold(sa.get_or_create({name!r}, lambda: np.array({number})))")
            if name not in self.names:
                self.publish(peer, name, number, keep=False)
            assert found == self.names[name].number
            self.names[name].holders.add(peer)

        @rule(peer=PEERS, name=NAMES, mode=st.sampled_from(["r+", "r", "c"]))
        def attach(self, peer, name, mode):
            code = f"hold(sa.attach({name!r}, mode={mode!r}))"
            if name in self.names:
                assert peers[peer](code) == self.names[name].number
                self.names[name].holders.add(peer)
            else:
                with pytest.raises(PeerError, match="NotFoundError"):
                    peers[peer](code)

        @precondition(lambda self: any(value.holders for value in self.values))
        @rule(data=st.data(), send=st.booleans(), drop=st.booleans())
        def send_or_drop(self, data, send, drop):
            value = data.draw(st.sampled_from([value for value in self.values if value.holders]))
            peer = data.draw(st.sampled_from(sorted(value.holders)))
            if send:
                value.tickets.append(peers[peer](f"bytes(ForkingPickler.dumps(held[{value.number}]))"))
            if drop:
                assert peers[peer](f"held.pop({value.number}).item()") == value.number
                value.holders.remove(peer)

        @precondition(lambda self: any(value.tickets for value in self.values))
        @rule(data=st.data(), peer=PEERS)
        def receive(self, data, peer):
            value = data.draw(st.sampled_from([value for value in self.values if value.tickets]))
            assert peers[peer](f"hold(pickle.loads({value.tickets.pop()}))") == value.number
            value.holders.add(peer)

        @precondition(lambda self: self.names)
        @rule(data=st.data(), keep=st.none() | st.booleans())
        def unlink_or_set_keep(self, data, keep):
            name = data.draw(st.sampled_from(sorted(self.names)))
            if keep is None:
                sa.unlink(name)
                del self.names[name]
            else:
                sa.set_keep(name, keep)
                self.names[name].keep = keep

        @precondition(lambda self: len(self.values) > 1)
        @rule(peer=PEERS | st.none())
        def kill_a_peer_or_the_daemon(self, peer):
            if peer is not None:
                peers[peer].kill()
                peers[peer] = start()
                for value in self.values:
                    value.holders.discard(peer)
            elif daemon := sa.stats().daemon_pid:
                kill(daemon)

        @invariant()
        def store_agrees(self):
            self.forget_the_dead()
            assert sa.names() == sorted(self.names)
            assert sa.stats().segments == len(self.values)
            for name, value in self.names.items():
                info = sa.info(name)
                assert (info.keep, set(info.holders)) == (value.keep, {peers[peer].pid for peer in value.holders})

        def teardown(self):
            for ticket in (ticket for value in self.values for ticket in value.tickets):
                peers[0](f"hold(pickle.loads({ticket}))")
            for peer in peers:
                peer("held.clear()")
            for name in sa.names():
                sa.unlink(name)

    run_state_machine_as_test(Machine, settings=settings(max_examples=8, stateful_step_count=40))


def test_two_writers_replace_one_name_under_readers(new_peer):
    state = sa.zeros(1, int, name="state")
    sa.zeros(20_000, name="x", keep=True)
    readers, writers = [new_peer(), new_peer()], [new_peer(), new_peer()]
    for reader in readers:
        reader("state, seen = sa.attach('state'), set()")
        reader.begin("""
            while not state[0]:
                a = sa.attach("x")
                assert (a == a[0]).all() and sa.exists("x") and sa.info("x").shape == a.shape
                assert (a == a[0]).all()
                seen.add(a[0].item())
            del a
        """)
    for sign, writer in zip((1, -1), writers, strict=True):
        writer.begin(
            f"for i in range(1, 600): sa.share(np.full(20_000, {sign} * i), name='x', keep=True, replace=True)"
        )
    for writer in writers:
        writer.result()
    state[0] = 1
    for reader in readers:
        reader.result()
        assert reader("len(seen)") > 5
        reader.exit()
    del state
    assert (sa.names(), sa.stats().segments, abs(sa.attach("x")[0])) == (["x"], 1, 599)
    sa.unlink("x")


def test_a_hundred_waiters_are_all_served():
    def take(_):
        with sa.lock("x"):
            return sa.get_or_create("x", lambda: np.ones(1))[0]

    with ThreadPoolExecutor(100) as pool:
        assert sum(pool.map(take, range(300))) == 300


def test_a_short_soak():
    report = run(sys.executable, ROOT / "scripts" / "soak.py", "--operations=4000", "--kills=60").stdout
    assert "0 corrupt reads, 0 errors, 0 hangs, 0 bytes left" in report

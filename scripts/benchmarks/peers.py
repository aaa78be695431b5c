"""Every row beside every peer that can do it, and beside the physical limit; then the same without huge pages."""

import contextlib
import itertools

import numpy as np
import torch

import shmarray as sa
from benchmarks import queues, stores
from benchmarks.harness import GIB, MIB, empty_pool, free_pool, no_huge_pages, race, report, timed, wake_free_memory

SIZES = {"4 KiB": 4096, "1 MiB": MIB, "64 MiB": 64 * MIB, "1 GiB": GIB}


def share_and_drop(peers, source):
    repeats, warm = max(1, min(500, 256 * MIB // source.nbytes)), source.copy()

    def steadily(peer):
        def work():
            for _ in range(repeats):
                peer.share_and_drop(source)
            getattr(peer, "settle", int)()

        def measure():
            # Its last turn was too long ago for a pool to be warm. The others have none.
            if isinstance(peer, stores.Shmarray):
                peer.share_and_drop(source)
                peer.settle()
            return timed(work)() / repeats

        return measure

    contenders = {label: steadily(peer) for label, peer in peers.items()}
    return race({**contenders, "limit": timed(lambda: np.copyto(warm, source), repeats)}, 11 if repeats > 1 else 5)


def first_share(peers, source):
    def first(label):
        def measure():
            empty_pool()
            with stores.Vineyard() if label == "Vineyard" else contextlib.nullcontext(peers[label]) as peer:
                wake_free_memory(2 * source.nbytes)
                # Ours ends when the daemon has given the memory back, as the others' drops do.
                return timed(lambda: (peer.share_and_drop(source), label == "shmarray" and free_pool()))()

        return measure

    return race({label: first(label) for label in peers}, 5)


def attach(peers, source, use, repeats):
    with contextlib.ExitStack() as stack:
        attachers = {
            label: stack.enter_context(peer.published(source))
            for label, peer in peers.items()
            # Vineyard's client keeps its server's whole arena mapped, so it has no first attach to measure.
            if hasattr(peer, "published") and (repeats > 1 or label != "Vineyard")
        }
        contenders = {label: timed(lambda a=attacher: a(use), repeats) for label, attacher in attachers.items()}
        if repeats > 1:
            # More than a process remembers.
            names = [str(number) for number in range(2000)]
            for name in names:
                sa.share(source, name=name, keep=True)
                stack.callback(sa.unlink, name)
            turns = itertools.cycle(names)
            contenders["shmarray, new names"] = timed(lambda: use(sa.attach(next(turns))), repeats)
        return race(contenders | ({"limit": timed(lambda: use(source))} if repeats == 1 else {}))


def small_calls(stdlib, source):
    new_names = map(str, itertools.count())
    contenders = {
        "stdlib, create and drop": lambda: stdlib.share_and_drop(source),
        # As the standard library's is.
        "share and drop with a new name": lambda: sa.share(source, name=next(new_names)),
        "the same with the name just dropped": lambda: sa.share(source, name="small"),
    }

    def with_the_daemons_share(work):
        def repeated():
            for _ in range(500):
                work()
            sa.stats()

        return lambda: timed(repeated)() / 500

    return race({label: with_the_daemons_share(work) for label, work in contenders.items()})


def rows(suffix):
    source = np.ones(GIB // 8, np.int64)
    report(f"fresh arrays of 19 MB through a queue{suffix}", queues.stream())
    report(f"round trip of a tiny shared array{suffix}", queues.round_trip())
    with stores.Vineyard() as vineyard:
        peers = {
            "shmarray": stores.Shmarray(),
            "stdlib": stores.Stdlib(),
            "SharedArray": stores.SharedArrays(),
            "torch": stores.Torch(),
            "Vineyard": vineyard,
        }
        for label, size in SIZES.items():
            report(f"share and drop {label}{suffix}", share_and_drop(peers, source[: size // 8]))
        report(f"other small calls{suffix}", small_calls(peers["stdlib"], source[:512]))
        report(f"the first share and drop of 1 GiB{suffix}", first_share(peers, source))
        report(f"attach and drop by name{suffix}", attach(peers, source[:512], len, 1000))
        report(f"first attach and read of 1 GiB{suffix}", attach(peers, source, np.max, 1))


def run():
    # Its pool of threads would not survive the forks.
    torch.set_num_threads(1)
    rows("")
    empty_pool()
    with no_huge_pages():
        rows(", no huge pages")

"""Path lists, a real model, many small arrays, and growing vectors."""

import multiprocessing
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil

import shmarray as sa
from benchmarks.harness import MIB, empty_pool, race, report, timed

PATHS = 5_000_000
MODEL = "distilbert/distilgpt2"


def private_bytes():
    return psutil.Process().memory_full_info().uss


def growth_of_forked_readers(paths):
    context = multiprocessing.get_context("fork")
    results, together = context.SimpleQueue(), context.Barrier(2)

    def read():
        before = private_bytes()
        sum(map(len, paths))
        # Both must still be there, or a page that the other has let go of would count as private.
        together.wait()
        results.put(private_bytes() - before)
        together.wait()

    readers = [context.Process(target=read) for _ in range(2)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    return max(results.get() for _ in readers) / MIB


def paths():
    def generate():
        return (f"/data/imagenet/train/n{index % 1000:08}/n{index:08}_image.JPEG" for index in range(PATHS))

    shared, plain = sa.SharedList(generate()), list(generate())
    print(f"\n{PATHS} paths read by 2 forked workers: private growth of each")
    for label, items in {"SharedList": shared, "list": plain}.items():
        print(f"  {label:44} {growth_of_forked_readers(items):.1f} MiB")
    orders = {"in order": list(range(200_000)), "at random": random.Random(0).sample(range(PATHS), 200_000)}

    def lookups(items, indices):
        def work():
            for index in indices:
                items[index]

        return lambda: timed(work)() / len(indices)

    kinds = {"SharedList": shared, "list": plain}
    report("one lookup", race({f"{k}, {o}": lookups(kinds[k], orders[o]) for k in kinds for o in orders}))


HELD = []


def run_model(name):
    import torch

    HELD.append(sa.attach(name, mode="r"))
    with torch.no_grad():
        return HELD[-1](torch.arange(16)[None]).logits.numpy()


def memory_besides_libraries():
    """This process's share of everything that is not a file on disk."""
    maps = psutil.Process().memory_maps()
    return sum(m.pss for m in maps if not m.path.startswith("/") or "shmarray-" in m.path or "memfd:" in m.path)


def model():
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    original = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    with torch.no_grad():
        expected = original(torch.arange(16)[None]).logits.numpy()
    # Running one such layer first takes the code and scratch memory that any process needs, shared weights or not.
    primer = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, n_layer=1)).eval()
    for name, value in {"primer": primer, "model": original, "weights": original.state_dict()}.items():
        sa.share(value, name=name, keep=True)
    workers = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(4)]

    def on_each(*call):
        return [future.result() for future in [worker.submit(*call) for worker in workers]]

    on_each(run_model, "primer")
    before = sum(on_each(memory_besides_libraries))
    same = all(np.array_equal(logits, expected) for logits in on_each(run_model, "model"))
    total, one_copy = sum(on_each(memory_besides_libraries)) - before, sa.info("model").nbytes
    for worker in workers:
        worker.shutdown()
    print(
        f"\n{MODEL} run in 4 processes: {total / one_copy:.2f} times its {one_copy / MIB:.0f} MiB; same outputs: {same}"
    )
    with tempfile.NamedTemporaryFile() as file:
        torch.save(original.state_dict(), file.name)
        contenders = {
            "attach": timed(lambda: sa.attach("weights")),
            "torch.load, cached": timed(lambda: torch.load(file.name)),
        }
        report("its state_dict", race(contenders))
    for name in ("primer", "model", "weights"):
        sa.unlink(name)


def small_arrays():
    sources = {count: [np.ones(16) for _ in range(count)] for count in (10_000, 100_000)}
    report("share a list of small arrays", race({f"{n}": timed(lambda n=n: sa.share(sources[n])) for n in sources}, 5))
    for count, arrays in sources.items():
        sa.share(arrays, name=str(count), keep=True)
    report("attach it", race({f"{n}": timed(lambda n=n: sa.attach(str(n))) for n in sources}, 5))
    print(f"  mappings: {len({id(array.base) for array in sa.attach('100000')})}")
    for count in sources:
        sa.unlink(str(count))


def vector():
    source = np.ones(32 * MIB)
    warm = source.copy()

    def extend(capacity):
        def measure():
            empty_pool()
            target = sa.Vector("f8", capacity=capacity)
            return timed(lambda: target.extend(source))()

        return measure

    contenders = {
        "a.copy()": timed(source.copy),
        "Vector.extend": extend(0),
        "a copy into warm memory": timed(lambda: np.copyto(warm, source)),
        "Vector.extend, with capacity": extend(len(source)),
    }
    report("add 256 MiB", race(contenders))

    def appends(count):
        def measure():
            target = sa.Vector("float32x64")
            row = np.ones(64, "f4")
            return timed(lambda: target.append(row), count)()

        return measure

    report("one append of a row, averaged over", race({f"{n} appends": appends(n) for n in (1000, 50_000)}, 3))


def run():
    for part in (paths, small_arrays, vector, model):
        part()
        sys.stdout.flush()

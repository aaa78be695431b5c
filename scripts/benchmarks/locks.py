"""`sa.lock` beside `multiprocessing.Lock`, free and fought for."""

import itertools
import multiprocessing
import time

import shmarray as sa
from benchmarks.harness import race, report

CONTEXT = multiprocessing.get_context("fork")


def theirs(lock, counter, count, work=0):
    for _ in range(count):
        with lock:
            counter[0] += 1
        if work:
            sum(range(work))


def ours(target, counter, count, work=0):
    for _ in range(count):
        with sa.lock(target):
            counter[0] += 1
        if work:
            sum(range(work))


def free(count=20_000):
    def standard():
        start = time.perf_counter()
        for _ in range(count):
            with lock:
                pass
        return (time.perf_counter() - start) / count

    def taking(targets):
        def measure():
            start = time.perf_counter()
            for target in itertools.islice(targets, count):
                with sa.lock(target):
                    pass
            return (time.perf_counter() - start) / count

        return measure

    lock, array, named = CONTEXT.Lock(), sa.zeros(1), sa.zeros(1, name="named")
    contenders = {
        "multiprocessing.Lock": standard,
        "by array": taking(itertools.repeat(array)),
        "by an array that has a name": taking(itertools.repeat(named)),
        "by name": taking(itertools.repeat("a lock")),
        "by the name of an array": taking(itertools.repeat("named")),
        "by a name never used before": taking(map(str, itertools.count())),
    }
    report("a free lock", race(contenders))


def fought_for(work, processes=4, count=50_000):
    def contender(take, lock):
        def fight():
            start.wait()
            take(lock, memoryview(counter), count, work)

        def measure():
            counter[0] = 0
            fighters = [CONTEXT.Process(target=fight) for _ in range(processes)]
            for fighter in fighters:
                fighter.start()
            start.wait()
            began = time.perf_counter()
            for fighter in fighters:
                fighter.join()
            assert counter[0] == processes * count
            return (time.perf_counter() - began) / counter[0]

        return measure

    counter, start = sa.zeros(1, int), CONTEXT.Barrier(processes + 1)
    contenders = {"multiprocessing.Lock": contender(theirs, CONTEXT.Lock()), "sa.lock": contender(ours, counter)}
    report(f"a lock that {processes} processes fight for, with {work} additions between turns", race(contenders, 7))


def run():
    free()
    fought_for(0)
    fought_for(100)

import argparse
import importlib

from benchmarks import harness

SUITES = ("core", "objects", "loaders", "files")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/benchmark")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (the default), or gpu")
    chosen = parser.parse_args().suites or SUITES
    if unknown := set(chosen) - {*SUITES, "gpu"}:
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    print(harness.machine())
    for suite in chosen:
        with harness.private_store():
            importlib.import_module(f"benchmarks.{suite}").run()

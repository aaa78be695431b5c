import argparse
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

from benchmarks import harness

SUITES = ("peers", "locks", "streams", "dicts", "scaling", "core", "objects", "loaders", "training", "files", "hosts")
FOLDER = Path(__file__).parents[2] / "benchmark-results"


def run(suite):
    print(f"\n{suite}, on {harness.machine()}")
    with harness.private_store():
        importlib.import_module(f"benchmarks.{suite}").run()
    FOLDER.mkdir(exist_ok=True)
    document = {"machine": harness.machine(), "seconds": harness.REPORTED}
    (path := FOLDER / f"{suite}.json").write_text(json.dumps(document, indent=2) + "\n")
    if suite == "peers":
        from benchmarks import chart

        rows = {title: row for title, row in harness.REPORTED.items() if not re.search("no huge|other small", title)}
        chart.draw(rows, harness.machine(), FOLDER / "peers.png")
    print(f"\nWritten to {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/benchmark")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (the default), or gpu")
    chosen = parser.parse_args().suites or SUITES
    if unknown := set(chosen) - {*SUITES, "gpu"}:
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    if len(chosen) == 1:
        run(chosen[0])
    else:
        # A process for each, since a peer may change the whole process. Importing dejaq changes the start method.
        for suite in chosen:
            subprocess.run([sys.executable, "-m", "benchmarks", suite], check=True)

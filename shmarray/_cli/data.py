"""The commands that move data: put, get and rm."""

import math
import signal
import sys

import click

from shmarray._cli import text
from shmarray._cli.completion import stored_names
from shmarray._errors import ExistsError, NotFoundError


@click.command(short_help="Store a file under a name.")
@click.argument("name")
@click.argument("file", type=click.Path(readable=False))
def put(name: str, file: str) -> None:
    """Store FILE under NAME, and keep it until `rm`.

    It may be npy, npz, safetensors, DGL, an Arrow tensor or GraphLearn's, whatever its extension.
    """
    from shmarray._client.creation import Naming
    from shmarray._formats.loading import load_as

    try:
        with text.progress_bar() as progress:
            load_as("/dev/stdin" if file == "-" else file, Naming(name, math.inf), progress=progress)
    except ExistsError:
        raise ExistsError(f"the name {name!r} is in use; `shmarray rm` it, or choose another") from None


@click.command(short_help="Write a stored value to a file.")
@click.argument("name", shell_complete=stored_names)
@click.argument("file", type=click.Path(readable=False))
def get(name: str, file: str) -> None:
    """Write the value under NAME to FILE, atomically.

    The extension chooses the format: .npy, .npz, .safetensors, .dgl, .arrow, or .pb for GraphLearn.
    """
    from shmarray._api.finding import attach
    from shmarray._api.inspection import info
    from shmarray._formats.saving import save_as

    total = info(name).nbytes
    # So that the draft is removed.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    with text.progress_bar() as progress:
        progress(0, total)
        save_as(
            "/dev/stdout" if file == "-" else file,
            attach(name, mode="r"),
            None,
            lambda done: progress(min(done, total), total),
        )


@click.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True, shell_complete=stored_names)
def rm(names: tuple[str, ...]) -> None:
    """Remove names. Processes that hold a value keep it."""
    from shmarray._client import catalog, store

    failed = False
    for name in names:
        try:
            catalog.unlink(store.current(), name)
        except (NotFoundError, ValueError) as error:
            text.complain(error)
            failed = True
    sys.exit(failed)

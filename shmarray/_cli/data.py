"""The commands that move data: put, get and rm."""

import fnmatch
import math
import sys

import click

from shmarray._cli import text
from shmarray._cli.completion import name_spelt, stored_names
from shmarray._errors import ExistsError, NotFoundError


def _seconds(context: click.Context, option: click.Parameter, given: str | None) -> float:
    if given is None:
        return math.inf
    if not (seconds := text.parse_duration(given)):
        raise click.BadParameter(f"{given!r} is no length of time; write one such as 90s, 30m, 12h or 7d.")
    return seconds


@click.command(short_help="Store a file under a name.")
@click.argument("name")
@click.argument("file", type=click.Path(readable=False))
@click.option("--replace", is_flag=True, help="Take over NAME atomically if it is in use.")
@click.option("--keep", metavar="TIME", callback=_seconds, help="Remove it after this long unused, such as 30m.")
@click.option("--version", metavar="TEXT", help="The version, which get_or_create compares.")
@click.option("--mmap", is_flag=True, help="Map FILE read-only, rather than copy it. It may be larger than memory.")
def put(name: str, file: str, replace: bool, keep: float, version: str | None, mmap: bool) -> None:
    """Store FILE under NAME, and keep it until `rm`.

    It may be npy, npz, safetensors, shmarray, Parquet, Feather, torch's, DGL's, an Arrow tensor or GraphLearn's,
    whatever its extension; or a folder with a Hugging Face model or with Parquet files.
    """
    from shmarray._client.creation import Naming
    from shmarray._formats.loading import load_as
    from shmarray._formats.sources import Request
    from shmarray._store import names

    names.encode(name)
    try:
        with text.progress_bar() as progress:
            request = Request(mode="r" if mmap else None, progress=progress)
            load_as("/dev/stdin" if file == "-" else file, Naming(name, keep, replace), version, None, request)
    except ExistsError:
        raise ExistsError(f"the name {name!r} is in use; pass --replace, or choose another") from None


@click.command(short_help="Write a stored value to a file.")
@click.argument("name", shell_complete=stored_names)
@click.argument("file", type=click.Path(readable=False))
def get(name: str, file: str) -> None:
    """Write the value under NAME to FILE, atomically.

    The extension chooses the format: .npy, .npz, .safetensors, .shmarray for any value, .parquet, .feather, .pt,
    .dgl, .arrow, or .pb for GraphLearn.
    """
    from shmarray._api.finding import attach
    from shmarray._api.inspection import info
    from shmarray._formats.saving import save_as

    total = info(name := name_spelt(name)).nbytes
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
@click.option("--glob", is_flag=True, help="Take each NAME as a pattern, such as 'run-*'. Quote it.")
def rm(names: tuple[str, ...], glob: bool) -> None:
    """Remove names. Processes that hold a value keep it."""
    from shmarray._client import catalog, store

    current, failed = store.current(), False
    present = catalog.all_names(current) if glob else []
    for given in names:
        try:
            if not (matches := fnmatch.filter(present, given) if glob else [name_spelt(given)]):
                raise NotFoundError(f"no name matches {given!r} in the store {current.label}")
            for name in matches:
                catalog.unlink(current, name, missing_ok=glob)
        except (NotFoundError, ValueError) as error:
            text.complain(error)
            failed = True
    sys.exit(failed)

"""The commands that move data: put, get and rm."""

import sys

import click

from shmarray._cli.text import printable
from shmarray._errors import FormatError, NotFoundError


@click.command()
@click.argument("name")
@click.argument("file", type=click.Path(readable=False))
def put(name: str, file: str) -> None:
    """Store FILE under NAME, and keep it until `rm`."""
    from shmarray._formats import npy
    from shmarray._objects.sharing import share

    share(npy.read(file), name=name, keep=True)


@click.command()
@click.argument("name")
@click.argument("file", type=click.Path(readable=False))
def get(name: str, file: str) -> None:
    """Write the value under NAME to FILE."""
    from shmarray._formats import npy
    from shmarray._objects.finding import attach
    from shmarray._objects.inspection import info

    if (kind := info(name).type) != "numpy.ndarray":
        raise FormatError(f"{name!r} is a {kind}, and a .npy file holds one NumPy array")
    npy.write(file, attach(name, mode="r"))


@click.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def rm(names: tuple[str, ...]) -> None:
    """Remove names. Processes that hold a value keep it."""
    from shmarray._client import catalog, store

    failed = False
    for name in names:
        try:
            catalog.unlink(store.current(), name)
        except (NotFoundError, ValueError) as error:
            click.echo(f"shmarray: {printable(str(error))}", err=True)
            failed = True
    sys.exit(failed)

"""The `shmarray` command. Each command imports what it needs, so that `--help` answers at once."""

import sys

import click

from shmarray._cli import daemon, data, doctor, look
from shmarray._cli.text import printable
from shmarray._errors import Error


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="shmarray", message="shmarray %(version)s")
def cli() -> None:
    """Look at and manage a store of shared-memory arrays.

    SHMARRAY_STORE selects the store, SHMARRAY_DIR where stores live, and SHMARRAY_CAPACITY its size.
    """


for _command in (look.ls, look.info, look.stats, data.put, data.get, data.rm, doctor.doctor, daemon.daemon):
    cli.add_command(_command)


def main() -> None:
    try:
        cli(prog_name="shmarray")
    except (Error, OSError, ValueError, TypeError) as error:
        sys.exit(f"shmarray: {printable(str(error))}")

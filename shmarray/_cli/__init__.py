"""The `shmarray` command. Each command imports what it needs, so that `--help` answers at once."""

import signal
import sys
import warnings

import click

from shmarray import __version__
from shmarray._cli import daemon, data, doctor, look
from shmarray._cli.text import complain, printable
from shmarray._errors import Error


@click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="shmarray %(version)s")
@click.pass_context
def cli(context: click.Context) -> None:
    """Look at and manage a store of shared-memory arrays.

    SHMARRAY_STORE selects the store, SHMARRAY_DIR where stores live, and SHMARRAY_CAPACITY its size.

    \b
    For completion in bash (or zsh_source, or fish_source):
      eval "$(_SHMARRAY_COMPLETE=bash_source shmarray)"
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


for _command in (look.ls, look.info, look.stats, data.put, data.get, data.rm, doctor.doctor, daemon.daemon):
    cli.add_command(_command)


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
    try:
        sys.exit(cli(prog_name="shmarray", standalone_mode=False))
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "shmarray"
        click.echo(f"shmarray: {printable(error.format_message())} See `{path} --help`.", err=True)
        sys.exit(error.exit_code)
    except (Error, OSError, ValueError, TypeError, ImportError) as error:
        sys.exit(f"shmarray: {printable(str(error))}")
    except Exception as error:
        # A stored object's own code, or a file's library, may raise anything, and with any text.
        sys.exit(f"shmarray: {type(error).__name__}: {printable(str(error))}")

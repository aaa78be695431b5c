"""`shmarray doctor`."""

import sys
import textwrap

import click

from shmarray._cli.text import printable

_COLOURS = {"ok": "green", "note": "blue", "warn": "yellow", "fail": "red"}


@click.command()
def doctor() -> None:
    """Check this machine, and say how to fix what is wrong."""
    from shmarray._cli.findings import examine

    findings = list(examine())
    for topic, (level, text, fix) in findings:
        lines = [printable(text), *([f"Fix: {printable(fix)}"] if fix else [])]
        if sys.stdout.isatty():
            lines = [piece for line in lines for piece in textwrap.wrap(line, 62, break_on_hyphens=False)]
        click.echo(f"{click.style(level.ljust(4), fg=_COLOURS[level])}  {topic:11} " + f"\n{'':18}".join(lines))
    sys.exit(any(finding.level == "fail" for _, finding in findings))

"""Writing to a terminal or a pipe. Users' text is always shown as text."""

import json
import sys
from collections.abc import Sequence

import click

Rows = Sequence[Sequence[str]]


def printable(text: str) -> str:
    """`text` with everything that a terminal would act on spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f}{unit}"
    return f"{max(seconds, 0):.3g}s"


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def print_table(header: Sequence[str], rows: Rows) -> None:
    """Fitted to the width of a terminal; in a pipe, one plain line for each row."""
    cells = [[printable(cell) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        lines = [header, *cells]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            click.echo("  ".join(map(str.ljust, line, widths)).rstrip())
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for title in header:
        table.add_column(title, overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))
    Console().print(table)


def print_fields(fields: Rows) -> None:
    width = max(len(label) for label, _ in fields)
    for label, value in fields:
        click.echo(f"{label:{width}}  {printable(value)}")

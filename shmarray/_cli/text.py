"""Writing to a terminal or a pipe. Users' text is always shown as text."""

import contextlib
import functools
import itertools
import json
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

Rows = Sequence[Sequence[str]]

_REFRESH_SECONDS = 1.0
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def printable(text: str) -> str:
    """`text` with everything that a terminal would act on spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def complain(error: Exception | str) -> None:
    click.echo(f"shmarray: {printable(str(error))}", err=True)


def duration(seconds: float) -> str:
    for unit, length in _UNITS.items():
        if seconds >= 2 * length and unit != "s":
            return f"{seconds / length:.0f}{unit}"
    return f"{max(seconds, 0):.3g}s"


def parse_duration(text: str) -> float | None:
    """The seconds in "30m", "1.5h" or "1h30m"."""
    if not re.fullmatch(r"(\d{1,9}(\.\d+)?[dhms])+", text):
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(r"([\d.]+)(\w)", text))


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def table(header: Sequence[str], rows: Rows, notes: Sequence[str], *, one_screen: bool) -> Any:
    """For a pipe, text with one line for each row. On a terminal, a first cell that does not fit gets its own line."""
    from rich.cells import cell_len
    from rich.text import Span, Text

    cells = [header, *rows]
    everything = "".join(itertools.chain.from_iterable(rows))
    # Then each character is one column wide, which is several times quicker to lay out.
    is_plain = everything.isascii() and everything.isprintable()
    if not is_plain:
        cells = [list(map(printable, row)) for row in cells]
    width_of: Callable[[str], int] = len if is_plain else cell_len
    widths = [max(map(width_of, column)) for column in zip(*cells, strict=True)]
    gap, columns, lines = "  ", shutil.get_terminal_size().columns, []
    if sys.stdout.isatty() and sum(widths) + len(gap) * (len(widths) - 1) > columns:
        gap = " "
        widths[0] = max(len(header[0]), min(widths[0], columns - sum(widths[1:]) - len(widths) + 1))
    for row in cells:
        if width_of(row[0]) > widths[0]:
            lines.append(row[0])
            row = "", *row[1:]
        lengths = widths if is_plain else [n + len(cell) - cell_len(cell) for cell, n in zip(row, widths, strict=True)]
        lines.append(gap.join(map(str.ljust, row, lengths)).rstrip())
    room = max(shutil.get_terminal_size().lines - len(notes) - 1, 2)
    if one_screen and sys.stdout.isatty() and len(lines) > room:
        lines[room - 1 :] = [f"... {len(lines) - room + 1} more lines; narrow it with a pattern"]
    plain = "\n".join([*lines, *([""] if notes else []), *notes])
    return Text(plain, spans=[Span(0, len(lines[0]), "bold")], overflow="fold") if sys.stdout.isatty() else plain


def show(render: Callable[[], Any], *, watch: bool) -> None:
    """Print what `render` makes, and with `watch` again and again until Ctrl-C."""
    with contextlib.ExitStack() as stack:
        shown = render()
        display: Callable[[Any], None] = click.echo
        if not isinstance(shown, str):
            from rich.console import Console
            from rich.live import Live

            live = stack.enter_context(Live(screen=True, auto_refresh=False)) if watch else None
            display = Console().print if live is None else functools.partial(live.update, refresh=True)
        display(shown)
        with contextlib.suppress(KeyboardInterrupt):
            while watch:
                time.sleep(_REFRESH_SECONDS)
                display(render())


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    """Gives a function of the bytes done and their total. It shows nothing unless stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def print_fields(fields: Rows) -> None:
    width = max(len(label) for label, _ in fields)
    for label, value in fields:
        click.echo(f"{label:{width}}  {printable(value)}")

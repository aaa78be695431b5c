"""The commands that only look: ls, info and stats."""

import collections
import dataclasses
import functools
import gc
import json
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from shmarray._cli import text
from shmarray._cli.completion import name_spelt, stored_names
from shmarray._store import sizes

if TYPE_CHECKING:
    from shmarray._api.inspection import Info

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _document(value: "Info") -> dict[str, object]:
    return {
        **{field.name: getattr(value, field.name) for field in dataclasses.fields(value)},
        "dtype": None if value.dtype is None else str(value.dtype),
        "keep": value.keep.total_seconds() if isinstance(value.keep, timedelta) else value.keep,
        "created": value.created.isoformat(),
    }


def _keep(value: "Info") -> str:
    if isinstance(value.keep, timedelta):
        return text.duration(value.keep.total_seconds())
    return "yes" if value.keep else "no"


# Many values are alike, and a store may have very many.
@functools.lru_cache(maxsize=1024)
def _kind_cells(type_name: str, shape: tuple[int, ...] | None, dtype: Any, device: str, nbytes: int) -> tuple[str, ...]:
    return (
        type_name.rpartition(".")[2],
        "-" if shape is None else "x".join(map(str, shape)) or "()",
        "-" if dtype is None else "record" if dtype.names else str(dtype),
        device,
        sizes.show(nbytes),
    )


_age = functools.lru_cache(maxsize=1024)(text.duration)


def _command_of(pid: int) -> str:
    import psutil

    try:
        return " ".join(psutil.Process(pid).cmdline())
    except psutil.Error:
        return ""


def _row(value: "Info") -> tuple[str, ...]:
    kind, shape, *rest = _kind_cells(value.type, value.shape, value.dtype, value.device, value.nbytes)
    if value.length is not None:
        shape = f"{value.length} entries" + f", {value.evicted} evicted" * bool(value.evicted)
    return (
        value.name or "",
        kind,
        shape,
        *rest,
        _keep(value),
        _age(int(time.time() - value.created.timestamp())),
        str(len(value.holders)),
    )


def _unnamed(values: "list[Info]") -> list[str]:
    from shmarray._client import store, unnamed

    groups = collections.defaultdict(list)
    for share in unnamed.survey(store.current(), {value.name: value.id for value in values}):
        groups[share.in_transit, share.former_name or ""].append(share)
    lines = []
    for (in_transit, former), group in sorted(groups.items()):
        label, verb = ("in transit", "sent") if in_transit else ("unnamed", "held")
        label += f", formerly {former!r}" * bool(former)
        by_pid: collections.Counter[int] = collections.Counter()
        for share in group:
            by_pid.update(dict.fromkeys(share.pids, share.nbytes))
        pids = ", ".join(str(pid) for pid, _ in by_pid.most_common(4)) + ", ..." * (len(by_pid) > 4)
        total = f"{sizes.show(sum(share.nbytes for share in group))} in {len(group)} segment{'s' * (len(group) > 1)}"
        lines.append(f"{label}: {total}" + f", {verb} by pid {pids}" * bool(pids))
    return lines


@click.command()
@click.argument("pattern", default="*", shell_complete=stored_names)
@_json_option
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
def ls(pattern: str, as_json: bool, watch: bool) -> None:
    """List the live names that match PATTERN, a glob.

    Beneath them is the memory that has no name.
    """
    import msgspec

    from shmarray._api.inspection import infos

    # Nothing here has cycles, and with many names the collector would take a third of the time.
    gc.set_threshold(1_000_000)

    def render() -> object:
        values = infos(name_spelt(pattern), text.complain)
        if as_json:
            # The standard library is several times slower when it indents.
            document = json.dumps(list(map(_document, values)))
            return document if watch else msgspec.json.format(document)
        header = "NAME", "TYPE", "SHAPE", "DTYPE", "DEVICE", "SIZE", "KEEP", "AGE", "HOLDERS"
        return text.table(header, list(map(_row, values)), _unnamed(values), one_screen=watch)

    text.show(render, watch=watch)


@click.command()
@click.argument("name", shell_complete=stored_names)
@_json_option
def info(name: str, as_json: bool) -> None:
    """Describe the value under NAME, and who holds it."""
    from shmarray._api import inspection

    value = inspection.info(name_spelt(name))
    if as_json:
        text.print_json(_document(value))
        return
    shown = {
        **_document(value),
        "nbytes": f"{value.nbytes} ({sizes.show(value.nbytes)})",
        "keep": _keep(value),
        "created": f"{value.created.astimezone():%Y-%m-%d %H:%M:%S %Z}",
        "holders": len(value.holders),
    }
    fields = [(label, str(field)) for label, field in shown.items() if field is not None]
    text.print_fields([*fields, *(("", f"{pid}  {_command_of(pid)}") for pid in value.holders)])


@click.command()
@_json_option
def stats(as_json: bool) -> None:
    """Show how full the store is."""
    from shmarray._client import catalog, store

    usage = catalog.usage(store.current())
    if as_json:
        text.print_json(usage._asdict())
        return
    text.print_fields(
        [
            ("segments", str(usage.segments)),
            ("used", sizes.show(usage.nbytes)),
            ("capacity", sizes.show(usage.capacity)),
            ("daemon", "not running" if usage.daemon_pid is None else f"pid {usage.daemon_pid}"),
        ]
    )

"""Byte counts as people write them."""

import re

_PREFIXES = "KMGTPE"


def show(nbytes: int) -> str:
    size, unit = float(nbytes), "B"
    for prefix in _PREFIXES:
        if size < 1024:
            break
        size, unit = size / 1024, f"{prefix}iB"
    return f"{nbytes} B" if unit == "B" else f"{size:.1f} {unit}"


def parse(text: str) -> int | None:
    """Read "8GiB", "8Gi", "8g" (powers of 1024, as in Docker), "8GB" (of 1000) or plain bytes."""
    match = re.fullmatch(rf"(\d{{1,20}}(?:\.\d+)?) *(?:([{_PREFIXES}])(IB|I|B)?|B)?", text.strip().upper())
    if match is None:
        return None
    number, prefix, suffix = match.groups()
    unit: int = (1000 if suffix == "B" else 1024) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
    return int(float(number) * unit)

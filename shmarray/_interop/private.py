"""Looking up what another library does not promise to keep."""

import operator
from typing import Any

# The tests require that this stays empty, so they notice when a release moves something.
missing: set[str] = set()


def find(owner: object, path: str, fallback: Any = None) -> Any:
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError:
        missing.add(path)
        return fallback

"""Completing names in a shell."""

from shmarray._errors import Error


def stored_names(context: object, parameter: object, incomplete: str) -> list[str]:
    """From the directory alone, so that a Tab never starts a daemon."""
    from shmarray._client import store

    try:
        directory = store.current().opened()
    except (Error, OSError, ValueError):
        return []
    return sorted(name for name in (directory.names() if directory else ()) if name.startswith(incomplete))

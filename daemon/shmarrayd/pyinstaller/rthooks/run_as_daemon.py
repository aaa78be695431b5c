"""Runs in a frozen program before its own script. If shmarray started the program, it becomes the daemon instead."""


def _run_as_daemon() -> None:
    # Inside a function, since this file shares its globals with the program's script.
    import importlib
    import sys

    from shmarray._store import launch

    launch.is_hooked = True
    if len(sys.argv) > 1 and sys.argv[1] in [launch.FROZEN_FLAG + name for name in ("main", "gpu_worker")]:
        sys.exit(importlib.import_module(sys.argv.pop(1).replace(launch.FROZEN_FLAG, "shmarrayd.")).main())


_run_as_daemon()
del _run_as_daemon

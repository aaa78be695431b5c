"""One file for each foreign library. Only these files import such a library or use its private names.

To add an array library, write a file here whose `ADAPTERS` has an `Adapter` for each of its classes, as `pandas.py`
does, and list it in `adapters.LIBRARIES`. Look up any private name with `private.find`, and fall back to something safe
without it.
"""

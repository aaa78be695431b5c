"""The compiled core: what must be atomic, uninterruptible or quick. It has no policy, and no twin in Python.

`core.pyi` lists what it offers. Each `.pxi` file has one part, and `core.pyx` joins them into one module.
"""

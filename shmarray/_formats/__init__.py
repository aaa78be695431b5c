"""Files into the store and out of it.

Each format's module has `read(source)`, which checks a file and describes its arrays without reading them, and
`write(target, obj)`, which refuses what the format cannot hold.
"""

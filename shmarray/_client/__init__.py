"""One process's side of the store, in bytes. Nothing here knows about arrays."""

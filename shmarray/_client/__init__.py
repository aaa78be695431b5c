"""One process's side of the store, in bytes. Nothing here knows about arrays."""

from shmarray._client.mapping import Mapping as Mapping, Mode as Mode
from shmarray._client.store import Store as Store

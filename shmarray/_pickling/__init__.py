"""From an object to a table of arrays and a pickle, and back. Stored values and references are both made so."""

from shmarray._pickling.adapters import Adapter as Adapter, Options as Options

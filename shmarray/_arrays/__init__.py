"""NumPy arrays over segments: dtypes, layouts, views and copies."""

from shmarray._arrays.layout import Array as Array, ShapeLike as ShapeLike
from shmarray._arrays.memories import OnGpu as OnGpu, device_of as device_of

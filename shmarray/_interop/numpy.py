"""NumPy's masked arrays, whose own pickling copies the data and the mask into bytes."""

from typing import Any

import numpy as np
from numpy.ma import MaskedArray, getmask, getmaskarray

from shmarray._interop import private
from shmarray._interop.adapter import Adapter, AnyArray, ArraySubclass, Options, pickles_like


class _Masked(ArraySubclass):
    def for_class(self, cls: type) -> Adapter:
        return self if pickles_like(cls, MaskedArray) else AnyArray()

    def take_apart(self, obj: Any, options: Options) -> Any:
        # An unset fill value stays unset, because NumPy's default does not fit every dtype.
        fill = None if private.find(obj, "_fill_value", np.nan) is None else obj.fill_value
        # After the mask come dtype, copy, subok, ndmin, fill_value, keep_mask, hard_mask and shrink.
        rest = None, False, True, 0, fill, True, obj.hardmask, False
        # A mask that NumPy made at the first write would be private.
        mask = getmaskarray(obj) if options.is_stored else getmask(obj)
        return MaskedArray.__new__, (type(obj), obj.data, mask, *rest)


ADAPTERS = {MaskedArray: _Masked()}

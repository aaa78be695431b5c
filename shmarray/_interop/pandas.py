"""pandas. Its columns are NumPy's or Arrow's arrays, which pickle finds by itself, with two exceptions."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas

from shmarray._arrays import places
from shmarray._interop import pandas_writes, private
from shmarray._interop.adapter import Adapter, Options


class _ArrowColumn(Adapter):
    """Its own pickling joins the chunks into a new buffer first."""

    def take_apart(self, obj: Any, options: Options) -> Any:
        # What pandas has cached about a column must not be stored with it.
        return object.__new__, (type(obj),), vars(obj) | ({"_cache": {}} if "_cache" in vars(obj) else {})

    def send(self, obj: Any) -> Any:
        from shmarray._interop import pyarrow

        is_shared = pyarrow.has_shared_buffer(obj.__arrow_array__().chunks)
        return self.take_apart(obj, Options()) if is_shared else NotImplemented


class _Block(Adapter):
    """With pickle's protocol 5, it copies its array unless that is contiguous, which a slice of rows is not."""

    def take_apart(self, obj: Any, options: Options) -> Any:
        return obj.__reduce_ex__(4)

    def send(self, obj: Any) -> Any:
        is_shared = type(obj.values) is np.ndarray and places.locate(obj.values) is not None
        return obj.__reduce_ex__(4) if is_shared else NotImplemented


class _Frame(Adapter):
    # After `frame["b"] = frame["a"]` two columns share memory, until pandas sees a write to either.
    has_separate_columns = True
    is_tabular = True

    def keys(self, obj: Any) -> Iterable[object] | None:
        return obj.columns if isinstance(obj, pandas.DataFrame) else None


ADAPTERS: dict[type, Adapter] = {pandas.DataFrame: _Frame(), pandas.Series: _Frame()}
if (_block := private.find(pandas, "_libs.internals.Block")) is not None:
    ADAPTERS[_block] = _Block()
if (_column := private.find(pandas, "arrays.ArrowExtensionArray")) is not None:
    ADAPTERS[_column] = _ArrowColumn()
# Earlier releases write in place, as NumPy does.
if int(pandas.__version__.partition(".")[0]) >= 3:
    pandas_writes.watch()

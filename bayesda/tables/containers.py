"""Convert any common container to a NumPy array or a pandas DataFrame, without a copy where possible."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from sklearn.utils import check_array

from bayesda.utils.arrays import Array


@dataclass(frozen=True)
class UnwrappedTable:
    """A table's cells, whether the user named its columns, and its row index if it has one."""

    data: Array | pd.DataFrame
    has_names: bool
    index: pd.Index | None = None


def is_dask(X: Any) -> bool:
    """Return whether `X` is a Dask collection, without importing Dask."""
    return type(X) is not np.ndarray and "dask" in sys.modules and type(X).__module__.startswith("dask")


def is_data_array(values: Any) -> bool:
    """Return whether `values` is an xarray DataArray, without importing xarray."""
    return hasattr(type(values), "to_dataset") and hasattr(type(values), "ndim")


def get_row_index(values: Any) -> pd.Index | None:
    """Return the row index of a pandas or xarray object, or None if the container has no row index."""
    if isinstance(values, pd.Series | pd.DataFrame):
        return values.index
    if is_data_array(values) and values.ndim:
        return values.indexes.get(values.dims[0])
    return None


def unwrap_table(X: Any, required_names: Collection[str] | None = None) -> UnwrappedTable:
    """Convert `X` to NumPy or pandas. Of a polars or Arrow table, only the `required_names` are read, if passed."""
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf":
        return UnwrappedTable(X, has_names=False)
    if is_data_array(X) and X.ndim == 2:
        frame = pd.DataFrame(X.values, X.get_index(X.dims[0]), X.get_index(X.dims[1]), copy=False)
        return UnwrappedTable(_require_nonempty(frame), X.dims[1] in X.coords, get_row_index(X))
    if isinstance(X, pd.DataFrame):
        # Columns 0, 1, 2, ... in order are the pandas default for unnamed columns.
        has_default_names = X.columns.dtype.kind == "i" and X.columns.equals(pd.RangeIndex(X.shape[1]))
        return UnwrappedTable(_require_nonempty(X), not has_default_names, X.index)
    if isinstance(X, np.ndarray) and X.dtype.names:
        return UnwrappedTable(_require_nonempty(pd.DataFrame(X)), has_names=True)
    narwhals_frame = nw.from_native(X, pass_through=True)
    if isinstance(narwhals_frame, nw.LazyFrame):
        raise ValueError(
            "X is a lazy table, but this method needs it in memory. "
            "Call .collect() or .compute() first, and take y from the same result."
        )
    if isinstance(narwhals_frame, nw.DataFrame):
        placeholder = np.full(len(narwhals_frame), np.nan)
        columns = {
            name: _convert_narwhals_column(narwhals_frame[name])
            if required_names is None or name in required_names
            else placeholder
            for name in narwhals_frame.columns
        }
        return UnwrappedTable(_require_nonempty(pd.DataFrame(columns, copy=False)), has_names=True)
    if np.ma.is_masked(X):
        X = np.ma.filled(X.astype(float if X.dtype.kind in "biuf" else object), np.nan)
    if isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
        X = np.array(X, object)  # NumPy would turn the numbers beside a text column into text
    array = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
    return UnwrappedTable(array if array.dtype.kind in "biuf" else pd.DataFrame(array).infer_objects(), has_names=False)


def unwrap_column(values: Any) -> Any:
    """Convert a polars, Arrow or masked column to NumPy or pandas, preserving nulls and categorical dtypes.

    Any other container is returned unchanged.
    """
    if np.ma.is_masked(values):
        return np.array(values.tolist(), object)
    if isinstance(values, np.ndarray):
        return values
    if isinstance(values, pd.Series):
        is_dictionary = isinstance(values.dtype, pd.ArrowDtype) and hasattr(values.dtype.pyarrow_dtype, "ordered")
        return pd.Series(values.tolist(), values.index, "category", values.name) if is_dictionary else values
    if hasattr(values, "dictionary_decode"):  # an Arrow array that is not chunked, which narwhals does not accept
        return pd.Categorical(values.to_pylist())
    narwhals_series = nw.from_native(values, series_only=True, pass_through=True)
    return _convert_narwhals_column(narwhals_series) if isinstance(narwhals_series, nw.Series) else values


def _convert_narwhals_column(column: nw.Series) -> Array | pd.Categorical:
    if column.dtype in (nw.Int128, nw.UInt128):  # NumPy has no such type
        return column.cast(nw.Float64).to_numpy()
    if column.dtype.is_nested():
        return np.fromiter(column.to_list(), object)
    if column.dtype in (nw.Categorical, nw.Enum):
        # Arrow's conversion to NumPy replaces a null in a dictionary column by one of the levels.
        return pd.Categorical(column.to_list(), getattr(column.dtype, "categories", None))
    return column.to_numpy()


def _require_nonempty(frame: pd.DataFrame) -> pd.DataFrame:
    if frame.empty:
        raise ValueError(f"X has {len(frame)} rows and {frame.shape[1]} columns, but it needs at least one of each.")
    return frame

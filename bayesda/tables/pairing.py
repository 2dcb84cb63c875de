"""Pair labels, weights and groups with the rows of X.

Rows are paired by position. If both arguments carry a row index that contradicts the positions, ValueError is raised.
"""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from bayesda.tables.containers import get_row_index, is_dask, unwrap_column


def read_paired_column(values: Any, row_index: pd.Index | None, name: str) -> Any:
    """Return the argument `name` as an in-memory column, after validating its row order against X's `row_index`."""
    if is_dask(values):
        from bayesda.tables.dask_graphs import is_shuffled

        if is_shuffled(values):
            raise ValueError(
                f"X is in memory, but {name} is a Dask collection that was shuffled, merged or persisted, so its rows "
                f"may be in another order. Compute the whole frame once, and take X and {name} from the result."
            )
        values = values.compute()
    validate_row_order(row_index, get_row_index(values), name)
    return unwrap_column(squeeze_single_column(values))


def squeeze_single_column(values: Any) -> Any:
    """Return the only column of a one-column table, and any other container unchanged."""
    if isinstance(values, np.ndarray | pd.Series):  # calling narwhals would cost a tenth of a small fit
        return values
    if isinstance(values, pd.DataFrame):
        return values.iloc[:, 0] if values.shape[1] == 1 else values
    frame = nw.from_native(values, eager_only=True, pass_through=True)
    return frame[:, 0].to_native() if isinstance(frame, nw.DataFrame) and frame.shape[1] == 1 else values


def validate_row_order(
    row_index: pd.Index | None, other_index: pd.Index | None, name: str, *, is_partition: bool = False
) -> None:
    """Raise ValueError if X's `row_index` and the `other_index` of argument `name` identify different rows.

    Indexes with no label in common are unrelated, unless they are one partition of longer indexes.
    """
    if row_index is None or other_index is None or len(row_index) != len(other_index) or row_index.equals(other_index):
        return
    is_shared = other_index.to_flat_index().isin(row_index.to_flat_index())
    # The default index 0, 1, 2, ... identifies no rows, unless the other index is a permutation of it.
    if any(index.equals(pd.RangeIndex(len(index))) for index in (row_index, other_index)):
        is_misaligned = is_shared.all() and len(row_index.unique()) == len(other_index.unique())
    else:
        is_misaligned = is_partition or is_shared.any()
    if is_misaligned:
        raise ValueError(
            f"X and {name} have different row indexes, so their rows may be in different orders. Reorder {name} to "
            f"match the index of X, as in {name}.loc[X.index], or pass {name}.values to pair rows by position."
        )

"""The input format of a custom PyMC model: one column per input column, with categorical features as level indices."""

from dataclasses import dataclass

import numpy as np

from bayesda.statistics.feature_space import DenseSpace
from bayesda.statistics.marginalization import IncompleteRows, WorkingRows
from bayesda.statistics.sufficient_statistics import Statistics
from bayesda.tables.columns import Columns
from bayesda.tables.table import Table
from bayesda.utils.arrays import Array
from bayesda.utils.messages import format_names

# Bounds on the number of synthetic rows. Within them, the rows cover every value in the range of an integer column.
_MIN_SYNTHETIC_ROWS, _MAX_SYNTHETIC_ROWS = 64, 10_000


@dataclass(frozen=True)
class InputCoding:
    """The table's `columns`, and their `scale` (P,) in the working space.

    `is_integer` is whether the model receives an integer array. `ranges` (2, p) holds the minimum and maximum of each
    input column, and `is_integer_column` (p,) is a mask of the columns whose values were all integers.
    """

    columns: Columns
    scale: Array
    is_integer: bool
    ranges: Array
    is_integer_column: Array

    @classmethod
    def from_table(cls, table: Table, values: Array, statistics: Statistics) -> InputCoding:
        """Build the coding from the table's coded rows, `values`. Scales are powers of two, so counts stay exact."""
        columns, within_class_sd = table.columns, statistics.compute_within_class_sd()
        validate_no_missing_values(np.isnan(values).any(axis=0) | columns.get_coded_mask(columns.empty_names), columns)
        dtypes = [table.data.dtype] * len(columns) if isinstance(table.data, np.ndarray) else table.data.dtypes
        is_integer = all(
            name in columns.levels or dtype.kind in "biu"
            for name, dtype in zip(columns.input_names, dtypes, strict=True)
        )
        X = _collapse_indicators(values, columns)
        is_integer &= bool(np.abs(X).max() <= np.iinfo(np.int32).max)  # pm.Data would overflow
        scale = np.exp2(np.round(np.log2(np.where(within_class_sd > 0, within_class_sd, 1))))
        return cls(columns, scale, is_integer, np.array([X.min(axis=0), X.max(axis=0)]), ~(X % 1).any(axis=0))

    @property
    def space(self) -> DenseSpace:
        """Return the working space, which includes every column."""
        return DenseSpace(np.arange(len(self.scale)), np.zeros(len(self.scale)), self.scale)

    def to_model_input(self, z: WorkingRows) -> Array:
        """Map rows of the working space to (n, p)."""
        if isinstance(z, IncompleteRows):
            validate_no_missing_values(z.is_missing.any(axis=0), self.columns)
            z = z.zero_filled
        return _collapse_indicators(z * self.scale, self.columns)

    def to_build_input(self, X: Array) -> Array:
        """Return a copy of the model input `X`, as integers if the user's table had an integer dtype."""
        return X.astype(int if self.is_integer and not (X % 1).any() else float)

    def generate_synthetic_rows(self, n_classes: int) -> tuple[Array, Array]:
        """Return rows and class indices that span the training ranges, and reveal nothing else of the training rows."""
        low, high = self.ranges
        n_rows = (
            int(np.clip(((high - low + 1) * self.is_integer_column).max(), _MIN_SYNTHETIC_ROWS, _MAX_SYNTHETIC_ROWS))
            + 2 * n_classes
        )
        # Irrational step sizes permute each column differently, without a random generator that may change across
        # releases.
        order = np.argsort(np.outer(np.arange(n_rows), np.sqrt(np.arange(len(low)) + np.pi)) % 1, axis=0)
        X = low + (high - low) * order / (n_rows - 1)
        return np.where(self.is_integer_column, X.round(), X), np.arange(n_rows) % n_classes


def validate_no_missing_values(has_missing_values: Array, columns: Columns) -> None:
    """Raise ValueError if the mask `has_missing_values` (P,) is true for any coded column."""
    if has_missing_values.any():
        names = format_names(columns.input_names[j] for j in np.unique(columns.input_indices[has_missing_values]))
        raise ValueError(
            f"Column {names} has missing values or categories that were not in the training data, which a "
            "PyMCClassifier cannot use. Impute them first, for example in a Pipeline with an imputer, or use "
            "BayesianLDA, BayesianQDA or BayesianRDA, which accept them."
        )


def _collapse_indicators(values: Array, columns: Columns) -> Array:
    """Replace the indicator columns of each categorical feature with one column of level indices."""
    starts = np.searchsorted(columns.input_indices, np.arange(len(columns.input_names)))
    level_indices = np.where(
        columns.get_coded_mask(columns.one_hot_levels), np.arange(len(columns)) - starts[columns.input_indices], 1
    )
    return np.add.reduceat(values * level_indices.astype(float), starts, axis=1)

"""The partition of the working space's axes into numeric features and indicator columns."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesda.plan import MAX_INDICATOR_AXES
from bayesda.statistics.feature_space import DenseSpace, FeatureSpace, ProjectedSpace, StandardizedStatistics
from bayesda.statistics.marginalization import (
    IncompleteRows,
    ProjectedIncompleteRows,
    WorkingRows,
    restore_nan,
    wrap_missing_values,
)
from bayesda.tables.columns import Columns
from bayesda.utils.arrays import Array


@dataclass(frozen=True)
class FeatureLayout:
    """The `category_indices` (q,): each axis's categorical column in the user's table, or -1 if the axis is numeric.

    A table without numeric features gets a placeholder feature, which has the same distribution in every class and is
    always missing, so that no model needs a special case for such a table.

    A projected space has one axis per indicator column, followed by the projection of the numeric features. Its
    `indicator_mask` (p,) marks the indicator columns among the features. That is None if the axes are the features.
    """

    category_indices: Array
    indicator_mask: Array | None = None

    @classmethod
    def from_columns(
        cls, columns: Columns, space: FeatureSpace, *, include_binary: bool = False
    ) -> FeatureLayout | None:
        """Return the layout, or None if no indicator column has an axis.

        If `include_binary` is true, binary numeric columns also count as indicator columns, unless they are projected.
        """
        if isinstance(space, ProjectedSpace):
            is_indicator = columns.is_indicator[space.column_indices]
            indices = columns.input_indices[space.column_indices[is_indicator]]
            if not 0 < len(indices) <= MAX_INDICATOR_AXES:
                return None
            return cls(np.pad(indices, (0, space.n_axes - len(indices)), constant_values=-1), is_indicator)
        is_indicator = (
            columns.is_indicator | columns.get_coded_mask(columns.binary_values)
            if include_binary
            else columns.is_indicator
        )[space.column_indices]
        if not is_indicator.any():
            return None
        return cls(np.where(is_indicator, columns.input_indices[space.column_indices], -1))

    @cached_property
    def numeric_indices(self) -> Array:
        """Return the indices (p,) of the numeric axes."""
        return np.flatnonzero(self.category_indices < 0)

    @cached_property
    def indicator_indices(self) -> Array:
        """Return the indices (m,) of the indicator axes."""
        return np.flatnonzero(self.category_indices >= 0)

    @cached_property
    def category_blocks(self) -> list[Array]:
        """Return each categorical feature's indices into the indicator columns."""
        indicator_categories = self.category_indices[self.indicator_indices]
        return [np.flatnonzero(indicator_categories == j) for j in np.unique(indicator_categories)]

    @cached_property
    def numeric_features(self) -> Array:
        """Return the indices of the numeric features among all features."""
        return self.numeric_indices if self.indicator_mask is None else np.flatnonzero(~self.indicator_mask)

    @cached_property
    def indicator_features(self) -> Array:
        """Return the indices (m,) of the indicator columns among all features."""
        return self.indicator_indices if self.indicator_mask is None else np.flatnonzero(self.indicator_mask)

    def select_indicators(self, z: WorkingRows) -> Array:
        """Return the standardized indicator columns (n, m) of the rows `z`, with NaN for missing values."""
        if not isinstance(z, IncompleteRows):
            return z[:, self.indicator_indices]
        return np.where(z.is_missing[:, self.indicator_features], np.nan, z.zero_filled[:, self.indicator_indices])

    def select_numeric_features(self, z: WorkingRows) -> WorkingRows:
        """Return the numeric axes of the rows `z`."""
        if isinstance(z, ProjectedIncompleteRows):
            values, is_missing = z.zero_filled[:, self.numeric_indices], z.is_missing[:, self.numeric_features]
            return (
                ProjectedIncompleteRows(values, is_missing, self._select_basis(z.basis)) if is_missing.any() else values
            )
        return wrap_missing_values(
            restore_nan(z)[:, self.numeric_indices] if len(self.numeric_indices) else np.full((len(z), 1), np.nan)
        )

    def _select_basis(self, basis: Array) -> Array:
        return basis[len(self.indicator_indices) :, self.numeric_features]

    def select_numeric_statistics(self, data: StandardizedStatistics) -> StandardizedStatistics:
        """Return the statistics of the numeric features."""
        if not len(self.numeric_indices):
            means = np.zeros((len(data.counts), 1))
            return StandardizedStatistics(data.counts, means, data.get_group_df(shared=False)[:, None, None], means)
        means = np.ascontiguousarray(data.means[:, self.numeric_indices])
        scatter = np.ascontiguousarray(data.scatter[:, self.numeric_indices[:, None], self.numeric_indices])
        feature_means = np.ascontiguousarray(data.feature_means[:, self.numeric_features])
        return StandardizedStatistics(data.counts, means, scatter, feature_means)

    def select_numeric_space(self, space: FeatureSpace) -> FeatureSpace:
        """Return the working space of the numeric features."""
        features = self.numeric_features if len(self.numeric_features) else np.zeros(1, int)
        standardization = (space.column_indices[features], space.center[features], space.scale[features])
        if isinstance(space, ProjectedSpace):
            return ProjectedSpace(*standardization, self._select_basis(space.basis))
        return DenseSpace(*standardization)

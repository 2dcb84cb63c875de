"""Prepare rows for data augmentation: the Gibbs sampler draws their missing cells or Student-t weights each sweep."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from bayesda.distributions.categorical_regression import CategoricalRegression
from bayesda.distributions.gaussian import compute_psd_factor
from bayesda.latent.training_data import TrainingData
from bayesda.plan import LatentRowCounts
from bayesda.priors.student_t import DegreesOfFreedomPrior
from bayesda.statistics.feature_space import FeatureSpace, StandardizedStatistics, sum_by_group
from bayesda.statistics.marginalization import MissingPatterns
from bayesda.statistics.merging import merge_statistics
from bayesda.statistics.rows import Rows
from bayesda.statistics.weights import are_relative_weights
from bayesda.utils.arrays import Array

if TYPE_CHECKING:
    from bayesda.kernels.augmentation import RowState
    from bayesda.kernels.missing_values import MissingValueState
    from bayesda.kernels.student_t import StudentTState


def _count_repeats(rows: Rows, numeric_columns: Array, *, is_student_t: bool) -> tuple[Array, Array]:
    """Return whether each row misses a numeric feature, and how many copies of it the sampler needs."""
    is_incomplete = np.isnan(rows.values)[:, numeric_columns].any(axis=1)
    # Each observation of an incomplete row has separate missing cells, so the row is repeated.
    return is_incomplete, np.where(is_incomplete, rows.weights, is_student_t & (rows.weights > 0))


def count_latent_rows(
    training: TrainingData, numeric_columns: Array, *, is_student_t: bool, uses_nuts: bool
) -> LatentRowCounts | None:
    """Count the rows with latent variables. Return None if there are none, or if the sampler cannot use them.

    They must all be in memory, and an incomplete row must have an integer weight. NUTS requires both of every row.
    """
    rows, earlier_statistics = training.rows, training.earlier_statistics
    if rows is None or (training.statistics.missing is None and not is_student_t):
        return None
    if earlier_statistics is not None and (uses_nuts or is_student_t or earlier_statistics.missing is not None):
        return None
    is_incomplete, repeat_counts = _count_repeats(rows, numeric_columns, is_student_t=is_student_t)
    if are_relative_weights(rows.weights if uses_nuts else repeat_counts) or not repeat_counts.any():
        return None
    return LatentRowCounts(repeat_counts[is_incomplete].sum(), repeat_counts[~is_incomplete].sum())


@dataclass(frozen=True)
class AugmentedRows:
    """The rows with latent variables: those with a missing numeric feature or, for Student-t classes, all rows.

    Attributes
    ----------
    z, class_indices, multiplicities
        (n, q), (n,) and (n,): the standardized rows, sorted by class; their classes; and the number of observations
        that each represents. The numeric features precede any indicator columns.
    complete_row_statistics
        The statistics of the numeric features, over the rows in which none is missing.
    regression
        The regression of any indicator columns on the numeric features, with the effects of the sample.
    """

    z: Array
    class_indices: Array
    multiplicities: Array
    complete_row_statistics: StandardizedStatistics
    regression: CategoricalRegression | None
    is_student_t: bool

    @classmethod
    def from_training_data(
        cls,
        training: TrainingData,
        space: FeatureSpace,
        regression: CategoricalRegression | None,
        *,
        is_student_t: bool,
    ) -> AugmentedRows:
        """Select the rows of `training` that have latent variables, and summarize the complete rows."""
        rows, earlier_statistics = training.require_rows(), training.earlier_statistics
        numeric_indices = np.arange(space.n_features) if regression is None else regression.layout.numeric_indices
        column_order = (
            numeric_indices if regression is None else np.r_[numeric_indices, regression.layout.indicator_indices]
        )
        is_incomplete, repeat_counts = _count_repeats(
            rows, space.column_indices[numeric_indices], is_student_t=is_student_t
        )

        complete_rows = replace(rows, values=np.nan_to_num(rows.values), weights=rows.weights * ~is_incomplete)
        statistics = complete_rows.summarize(training.statistics)
        statistics = statistics if earlier_statistics is None else merge_statistics(earlier_statistics, statistics)
        scale = space.scale[numeric_indices]
        means = np.ascontiguousarray(space.standardize(statistics.means)[:, numeric_indices])
        scatter = statistics.get_dense_scatter(space.column_indices[numeric_indices]) / np.outer(scale, scale)
        complete_row_statistics = StandardizedStatistics(statistics.counts, means, scatter, means)

        z = space.standardize(rows.values)[:, column_order]
        z[~is_incomplete] = np.nan_to_num(z[~is_incomplete])  # indicators matter only for imputing numeric features
        row_indices = np.repeat(np.arange(len(z)), repeat_counts.astype(int))
        row_indices = row_indices[np.argsort(rows.codes[row_indices], kind="stable")]
        multiplicities = np.where(is_incomplete, 1.0, rows.weights)
        if regression is not None:
            effects = regression.compute_sample_effects(space.standardize(training.statistics.means))
            regression = replace(regression, effects=effects)
        return cls(
            z[row_indices],
            rows.codes[row_indices],
            multiplicities[row_indices],
            complete_row_statistics,
            regression,
            is_student_t,
        )

    @property
    def has_missing_values(self) -> bool:
        """Return whether any row has a missing numeric feature."""
        return bool(np.isnan(self.z).any())

    def build_sampler_state(
        self, statistics: StandardizedStatistics, prior_scatter: Array
    ) -> tuple[RowState, MissingValueState | None]:
        """Build the initial sampler state of the rows, and of their missing cells if they have any.

        `statistics` are the expected statistics of the numeric features. `prior_scatter` (G, p, p) is the scatter of
        the covariance prior.
        """
        from bayesda.kernels.augmentation import RowState

        class_count, p = statistics.means.shape
        fixed_weight = float(not self.is_student_t)  # for Student-t classes the complete rows are in `z` instead
        fixed_scatter = (
            sum_by_group(self.complete_row_statistics.scatter, len(prior_scatter) == 1) if fixed_weight else 0
        )
        rows = RowState(
            values=np.ascontiguousarray(np.nan_to_num(self.z)),
            weights=self.multiplicities.copy(),
            class_starts=np.searchsorted(self.class_indices, np.arange(class_count + 1)),
            means=statistics.means.copy(),
            counts=statistics.counts.copy(),
            fixed_counts=fixed_weight * self.complete_row_statistics.counts,
            fixed_means=fixed_weight * self.complete_row_statistics.means,
            fixed_scatters=np.ascontiguousarray(prior_scatter + fixed_scatter),
            residuals=np.zeros((p, len(self.z))),
            root_weights=np.zeros(len(self.z)),
            deviation=np.zeros(p),
        )
        return rows, self._build_missing_value_state(rows) if self.has_missing_values else None

    def _build_missing_value_state(self, rows: RowState) -> MissingValueState:
        """Group the incomplete rows by pattern, and express the indicator regression as a precision matrix."""
        from bayesda.kernels.missing_values import MissingValueState, allocate_gibbs_scratch

        (class_count, p), q = rows.means.shape, self.z.shape[1]
        slopes, effects, precision = np.zeros((0, p)), np.zeros((class_count, 0)), np.zeros((q, q))
        if self.regression is not None:
            slopes, effects = self.regression.slopes, self.regression.effects
            residual_map = np.c_[-slopes, np.eye(q - p)]
            precision = residual_map.T @ np.linalg.solve(self.regression.residual, residual_map)
        # The rows of a pattern must have equal weights, so each Student-t row is a separate pattern.
        patterns = MissingPatterns.from_mask(
            np.isnan(self.z), np.arange(len(self.z)) if self.is_student_t else self.class_indices
        )
        return MissingValueState(
            *patterns,
            pattern_classes=patterns.get_class_indices(self.class_indices),
            indicator_slopes=np.ascontiguousarray(slopes),
            indicator_effects=np.ascontiguousarray(effects),
            indicator_precision=np.ascontiguousarray(precision),
            scratch=allocate_gibbs_scratch(rows),
        )

    def build_student_t_state(
        self, prior: DegreesOfFreedomPrior, initial_nu: float, prior_scatter: Array
    ) -> StudentTState:
        """Build the initial Student-t sampler state. `prior_scatter` (G, p, p) is that of the covariance prior."""
        from bayesda.kernels.student_t import StudentTState, allocate_scratch

        group_count, p, _ = prior_scatter.shape
        group_indices = self.class_indices % group_count
        return StudentTState(
            nu=np.array([float(initial_nu)]),
            is_nu_sampled=not prior.fixed_nu,
            prior_shape=prior.shape,
            prior_rate=prior.rate,
            min_nu=prior.min_nu,
            multiplicities=self.multiplicities,
            group_starts=np.searchsorted(group_indices, np.arange(group_count + 1)),
            group_counts=np.bincount(group_indices, self.multiplicities, group_count),
            prior_factors=np.ascontiguousarray(np.linalg.qr(compute_psd_factor(prior_scatter).mT, mode="r").mT),
            scratch=allocate_scratch(len(self.z), group_count, p),
        )

"""Statistics of Student-t classes, which downweight outliers, by EM (Liu, Rubin and Wu, 1998).

A row with p observed numeric features, at a squared distance d^2 from its class, has the weight (nu + p) / (nu + d^2).
The means and the scatter are weighted, and the counts are not. Everything that is estimated from the data before
sampling is estimated from these statistics, so that no outlier can determine a prior's center or scale.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import gammaln, ndtri

from bayesda.latent.expectation_maximization import MAX_DATASET_PASSES, LatentVariable
from bayesda.latent.imputation import ImputationModel, count_stable_covariance_rows
from bayesda.latent.missing_values import compute_complete_statistics
from bayesda.statistics.feature_space import DenseSpace, sum_by_group
from bayesda.statistics.marginalization import IncompleteRows, wrap_missing_values
from bayesda.statistics.merging import merge_statistics
from bayesda.statistics.rows import Rows
from bayesda.statistics.standardization import standardize_statistics
from bayesda.statistics.sufficient_statistics import (
    CANCELLATION_TOLERANCE,
    Statistics,
    StudentTStatistics,
    rotate_to_principal_axes,
)
from bayesda.utils.arrays import Array
from bayesda.utils.constants import POSITIVE_FLOOR, ROBUST_NU
from bayesda.utils.threads import serial_blas

# nu ~ Gamma(2, 0.1), of Juarez and Steel (2010). Below 1 a class has no mean, and tied values could decide the fit.
NU_SHAPE, NU_RATE, MIN_NU = 2.0, 0.1, 1.0
# Under that prior, nu stays below this for any number of Gaussian rows.
_MAX_NU = 1e5
# A covariance with too few rows to be stable takes the remainder from its shrinkage target, or it would expand to
# fit an outlier. The target always has at least this weight in rows, which tied values need.
_MIN_TARGET_WEIGHT = 0.01
# EM stops once the weights change by less than this fraction of their sampling error, which is about 1 / sqrt(n).
_TOLERANCE = 0.1
# The step in log nu for the curvature of its posterior.
_CURVATURE_STEP = 0.05


def compute_scale_adjustment(nu: Array | float, p: int) -> Array:
    """Return (nu / (nu + p))^(2 / p). Sigma divided by this is independent of nu in the posterior."""
    return np.exp(-2 / p * np.log1p(p / np.asarray(nu)))


def compute_relative_efficiency(nu: float, p: int) -> float:
    """Return a row's information on a mean or a correlation, relative to a Gaussian row with the same Sigma."""
    return (nu + p) / (nu + p + 2)


@dataclass(frozen=True)
class _ClassDistributions:
    """The t distributions that weight rows: `location` (K, p) and `covariance` (G, p, p), in a numeric `space`.

    `scatter_weights` (G,) are the derivatives of each covariance with respect to the scatter of its rows.
    """

    space: DenseSpace
    location: Array
    covariance: Array
    nu: float
    scatter_weights: Array | float = 0.0

    @classmethod
    def from_medians(cls, rows: Rows, statistics: Statistics, numeric_indices: Array) -> _ClassDistributions:
        """Return independent features, located at the class medians and scaled by the median absolute deviation."""
        nonzero_rows = rows.take(rows.weights > 0)
        values, medians = (
            nonzero_rows.values[:, numeric_indices].astype(float),
            statistics.means[:, numeric_indices].copy(),
        )
        for k in np.unique(nonzero_rows.codes):
            medians[k] = _compute_weighted_medians(
                values[nonzero_rows.codes == k], nonzero_rows.weights[nonzero_rows.codes == k], medians[k]
            )
        deviations = np.abs(values - medians[nonzero_rows.codes])
        deviations[deviations == 0] = np.nan  # or a column of mostly ties would have no scale
        scale = _compute_weighted_medians(deviations, nonzero_rows.weights, np.ones(len(numeric_indices))) / ndtri(0.75)
        space = DenseSpace(numeric_indices, medians[statistics.counts > 0].mean(axis=0), scale)
        return cls(space, (medians - space.center) / scale, np.eye(len(numeric_indices))[None], ROBUST_NU)

    def refit(self, statistics: Statistics, shared: bool) -> _ClassDistributions:
        """Run the M step. Class covariances shrink toward the pooled one, and that toward the identity."""
        space = self.space
        scatter = statistics.get_dense_scatter(space.column_indices) / np.outer(space.scale, space.scale)
        df = np.maximum(statistics.counts - 1, 0)[:, None, None]
        covariance, scatter_weights = np.eye(space.n_features)[None], np.zeros(1)
        for is_pooled in (True,) if shared else (True, False):
            group_df = sum_by_group(df, is_pooled)
            target_weight = np.maximum(count_stable_covariance_rows(space.n_features) - group_df, _MIN_TARGET_WEIGHT)
            covariance = (sum_by_group(scatter, is_pooled) + target_weight * covariance) / (group_df + target_weight)
            scatter_weights = (1 + target_weight * scatter_weights) / (group_df + target_weight)
        location = space.standardize(statistics.means)
        return replace(self, location=location, covariance=covariance, scatter_weights=scatter_weights.ravel())

    def compute_distances(self, rows: Rows) -> tuple[Array, Array]:
        """Return d^2 and p, each (n,), of the observed numeric features of `rows`."""
        offsets = self.space.standardize(rows.values) - self.location[rows.codes]
        distances = np.empty(len(rows))
        for g, precision in enumerate(np.linalg.inv(self.covariance)):
            in_group = rows.codes == g if len(self.covariance) > 1 else slice(None)
            z = wrap_missing_values(offsets[in_group])
            zero_filled = z.zero_filled if isinstance(z, IncompleteRows) else z
            distances[in_group] = np.vecdot(zero_filled @ precision, zero_filled)
            if isinstance(z, IncompleteRows):
                distances[in_group] -= z.compute_marginal_correction(
                    precision[None], np.zeros((1, 1, len(precision)))
                ).reduction[0, 0]
        return np.maximum(distances, 0), (~np.isnan(offsets)).sum(axis=1)

    def downweight_rows(self, rows: Rows) -> Rows:
        """Return `rows` with their weights multiplied by the Student-t weights."""
        distances, p = self.compute_distances(rows)
        return replace(rows, weights=rows.weights * (self.nu + p) / (self.nu + distances))


def _compute_weighted_medians(values: Array, weights: Array, default: Array) -> Array:
    """Return the weighted median (p,) of each column's observed `values`, or `default` for a column with none."""
    order = np.argsort(values, axis=0)
    ordered = np.take_along_axis(values, order, axis=0)
    cumulative = np.cumsum(weights[order] * ~np.isnan(ordered), axis=0)
    half, columns = cumulative[-1] / 2, np.arange(values.shape[1])
    middle = (
        ordered[(cumulative >= half).argmax(axis=0), columns] + ordered[(cumulative > half).argmax(axis=0), columns]
    )
    return np.where(half > 0, middle / 2, default)


@dataclass(frozen=True)
class StudentTModel:
    """A Student-t likelihood. `nu` is None if it is estimated, and `shared` means one scale matrix for all classes."""

    nu: float | None
    shared: bool

    def initialize_state(self, rows: Rows, template: Statistics, earlier: Statistics | None) -> StudentTScales | None:
        """Initialize EM for `rows` in memory and any `earlier` statistics. Return None if no feature is numeric."""
        unweighted = rows.summarize(template)
        unweighted = unweighted if earlier is None else merge_statistics(earlier.undiscounted, unweighted)
        earlier, student_t = (None, None) if earlier is None else (replace(earlier, student_t=None), earlier.student_t)
        with serial_blas():
            if (classes := self._initialize_classes(rows, unweighted, earlier)) is None:
                return None
            unweighted = rotate_to_principal_axes(unweighted)
        return _SingleBatchScales(
            unweighted,
            self,
            classes,
            unweighted,
            rows=rows,
            earlier=earlier,
            earlier_student_t=student_t,
            duplicate_weights=_sum_duplicate_weights(rows, classes.space),
        )

    def _initialize_classes(
        self, rows: Rows, unweighted: Statistics, earlier: Statistics | None
    ) -> _ClassDistributions | None:
        """Return the initial distributions, excluding redundant columns, which must not count toward p."""
        columns = unweighted.columns
        is_numeric = ~columns.is_indicator & unweighted.find_varying_columns().any(axis=0)
        is_numeric &= ~columns.get_coded_mask(columns.binary_values)
        if not is_numeric.any():
            return None
        if earlier is not None and earlier.counts.sum() > rows.weights.sum():
            space = standardize_statistics(earlier)[0]
            if (is_selected := is_numeric[space.column_indices]).any():
                numeric_space = DenseSpace(
                    space.column_indices[is_selected], space.center[is_selected], space.scale[is_selected]
                )
                return _ClassDistributions(numeric_space, np.empty(0), np.empty(0), ROBUST_NU).refit(
                    earlier, self.shared
                )
        initial_classes = _ClassDistributions.from_medians(rows, unweighted, np.flatnonzero(is_numeric))
        selected_indices = standardize_statistics(
            self.restore_counts(
                compute_complete_statistics(initial_classes.downweight_rows(rows), unweighted, earlier), unweighted
            )
        )[0].column_indices
        numeric_indices = selected_indices[is_numeric[selected_indices]]
        if len(numeric_indices) == is_numeric.sum():
            return initial_classes
        return _ClassDistributions.from_medians(rows, unweighted, numeric_indices) if len(numeric_indices) else None

    def restore_counts(self, weighted: Statistics, unweighted: Statistics) -> Statistics:
        """Give `weighted` the counts of `unweighted`. Each covariance keeps the divisor sum w, which accelerates EM."""
        totals = sum_by_group(weighted.counts, self.shared)
        count_ratio = np.divide(
            sum_by_group(unweighted.counts, self.shared), totals, out=np.ones_like(totals), where=totals > 0
        )
        count_ratio = np.broadcast_to(count_ratio, unweighted.counts.shape)[:, None, None]
        missing = weighted.missing
        if missing is not None:
            observed = replace(
                missing.observed,
                counts=unweighted.observed.counts,
                sums_of_squares=count_ratio[:, 0] * missing.observed.sums_of_squares,
            )
            missing = replace(
                missing,
                observed=observed,
                imputed_scatter=None if missing.imputed_scatter is None else count_ratio * missing.imputed_scatter,
            )
        return replace(
            weighted,
            counts=unweighted.counts,
            scatter=count_ratio * weighted.get_dense_scatter(),
            factors=None,
            missing=missing,
        )


@dataclass(frozen=True)
class StudentTScales(LatentVariable):
    """The precision scale of each Student-t row, whose expectation is the row's weight. Nu is held fixed.

    `unweighted` has the statistics of the same rows without those weights. See `StudentTStatistics` for
    `log_nu_variance`.
    """

    model: StudentTModel
    classes: _ClassDistributions
    unweighted: Statistics
    log_nu_variance: float = 0.0

    @cached_property
    def _imputation_model(self) -> ImputationModel:
        return ImputationModel.from_statistics(self.statistics)

    def compute_expected_statistics(self, rows: Rows) -> Statistics:
        rows = self.classes.downweight_rows(rows)
        weighted = rows.summarize(self.unweighted)
        return (
            weighted
            if self.unweighted.missing is None
            else self._imputation_model.compute_expected_statistics(rows, weighted)
        )

    def update_state(self, expected: Statistics) -> Self:
        # Only the subsample was searched for redundant columns and directions of low variance.
        if expected.missing is not None and (missing := self.statistics.missing) is not None:
            missing = replace(
                missing, observed=expected.missing.observed, imputed_scatter=expected.missing.imputed_scatter
            )
            expected = replace(expected, missing=missing)
        state = self._maximize(expected, self.classes.nu, self.log_nu_variance)
        changes = (state.classes.location - self.classes.location, state.classes.covariance - self.classes.covariance)
        standard_error = 1 / np.sqrt(self.unweighted.counts.max())
        return replace(state, has_converged=max(np.abs(change).max() for change in changes) < standard_error)

    def extend_to_dataset(self, subsample: Rows, template: Statistics) -> StudentTScales:
        return StudentTScales(
            self.statistics, self.model, self.classes, template, self.log_nu_variance, max_iterations=MAX_DATASET_PASSES
        )

    def _maximize(self, expected: Statistics, nu: float, log_nu_variance: float) -> Self:
        statistics = self.model.restore_counts(expected, self.unweighted)
        statistics = replace(statistics, student_t=StudentTStatistics(nu, log_nu_variance, self.unweighted))
        classes = replace(self.classes.refit(statistics, self.model.shared), nu=nu)
        return replace(self, classes=classes, statistics=statistics, log_nu_variance=log_nu_variance)


@dataclass(frozen=True, kw_only=True)
class _SingleBatchScales(StudentTScales):
    """The scales of `rows` in memory, by the ECME variant of EM.

    Each iteration also fits nu and the size of the covariances, which need every row's distance, and runs a nested EM
    for any missing values. `scales` (n,) are the expectations in the previous iteration, or 0 before the first.
    `duplicate_weights` (n,) are the total weights of the rows that equal each row.
    """

    rows: Rows
    earlier: Statistics | None
    earlier_student_t: StudentTStatistics | None
    duplicate_weights: Array
    scales: Array | float = 0.0

    def _compute_held_out_distances(self, distances: Array, p: Array) -> Array:
        """Convert in-sample `distances` (n,) to those from a fit without each row, by Sherman and Morrison's formula.

        With few rows per feature, a heavily weighted row would otherwise attract the fit, and so gain more weight.
        Identical rows are removed together, up to `p` of them, since ties in a few features occur by chance.
        """
        codes, counts, shared = self.rows.codes, self.unweighted.counts, self.model.shared
        totals = np.bincount(codes, self.rows.weights * self.scales, len(counts))
        if self.earlier is not None:
            totals += np.maximum(counts - np.bincount(codes, self.rows.weights, len(counts)), 0)
        count_ratios = sum_by_group(counts, shared) / sum_by_group(totals, shared).clip(POSITIVE_FLOOR)
        weights = np.minimum(self.duplicate_weights, p) * self.scales
        # A class's only row has no held-out distance.
        remaining_fractions = 1 - weights / totals[codes].clip(POSITIVE_FLOOR)
        remaining_fractions[remaining_fractions < CANCELLATION_TOLERANCE] = 1
        gains = np.broadcast_to(count_ratios * self.classes.scatter_weights, counts.shape)[codes] * weights
        determinant_ratios = np.maximum(1 - gains * distances / remaining_fractions, CANCELLATION_TOLERANCE)
        return distances / (remaining_fractions**2 * determinant_ratios)

    @cached_property
    def _next_estimates(self) -> tuple[Array, float, float]:
        """Return the expected scales (n,), nu and the variance of log nu for this iteration."""
        classes, weights, is_first = self.classes, self.rows.weights, self.statistics.student_t is None
        distances, p = classes.compute_distances(self.rows)
        nu, log_nu_variance = self.model.nu or classes.nu, 0.0
        if not is_first:
            distances = self._compute_held_out_distances(distances, p)
        if not is_first and self.earlier is None:
            distances = _rescale_distances(distances, p, weights, nu)
        if not is_first and self.model.nu is None:
            nu, log_nu_variance = _estimate_nu(distances, p, weights, classes, self.earlier_student_t)
            distances *= compute_scale_adjustment(classes.nu, classes.space.n_features) / compute_scale_adjustment(
                nu, classes.space.n_features
            )
        return (nu + p) / (nu + distances), nu, log_nu_variance

    def compute_expected_statistics(self, rows: Rows) -> Statistics:
        rows, previous = replace(rows, weights=rows.weights * self._next_estimates[0]), self.statistics
        if previous.student_t is None or previous.missing is None or previous.missing.imputed_scatter is None:
            return compute_complete_statistics(rows, self.unweighted, self.earlier)
        return compute_complete_statistics(rows, previous, self.earlier, self._imputation_model)

    def update_state(self, expected: Statistics) -> Self:
        scales, nu, log_nu_variance = self._next_estimates
        squared_change = self.rows.weights @ (scales - self.scales) ** 2
        has_converged = bool(squared_change < _TOLERANCE**2 and (self.model.nu or log_nu_variance))
        return replace(self._maximize(expected, nu, log_nu_variance), scales=scales, has_converged=has_converged)


def _sum_duplicate_weights(rows: Rows, space: DenseSpace) -> Array:
    """Return the total weight (n,) of the rows that have the class of each row, and its values in `space`."""
    keys = np.ascontiguousarray(np.column_stack([rows.codes, rows.values[:, space.column_indices]]), float)
    row_ids = np.unique(keys.view(f"V{keys.strides[0]}").ravel(), return_inverse=True)[1]
    return np.bincount(row_ids, rows.weights)[row_ids]


def _rescale_distances(distances: Array, p: Array, sample_weights: Array, nu: float) -> Array:
    """Take one EM step on a common multiple of the covariances, which pooling biases. Return the new distances."""
    weights = sample_weights * (nu + p) / (nu + distances)
    weighted_sum = weights @ distances
    return distances * (weights @ p / weighted_sum) if weighted_sum else distances


def _estimate_nu(
    distances: Array, p: Array, sample_weights: Array, classes: _ClassDistributions, earlier: StudentTStatistics | None
) -> tuple[float, float]:
    """Return nu at the mode of log nu, with Sigma rescaled to match, and the variance of log nu.

    The fit to any `earlier` rows is the prior.
    """
    row_counts_by_p = np.bincount(p, sample_weights)
    p_values, feature_count = np.arange(len(row_counts_by_p)), classes.space.n_features

    def compute_energy(log_nu: float) -> float:
        nu = np.exp(log_nu)
        scale = nu * compute_scale_adjustment(nu, feature_count) / compute_scale_adjustment(classes.nu, feature_count)
        log_constants = gammaln((nu + p_values) / 2) - gammaln(nu / 2) - p_values / 2 * np.log(scale)
        negative_log_likelihood = (sample_weights * (nu + p)) @ np.log1p(
            distances / scale
        ) / 2 - row_counts_by_p @ log_constants
        if earlier is None or not earlier.log_nu_variance:
            return float(negative_log_likelihood + NU_RATE * nu - NU_SHAPE * log_nu)
        return float(negative_log_likelihood + (log_nu - np.log(earlier.nu)) ** 2 / earlier.log_nu_variance / 2)

    mode = minimize_scalar(compute_energy, bounds=np.log([MIN_NU, _MAX_NU]), options={"xatol": 1e-3})
    curvature = (
        compute_energy(mode.x + _CURVATURE_STEP) + compute_energy(mode.x - _CURVATURE_STEP) - 2 * mode.fun
    ) / _CURVATURE_STEP**2
    return float(np.exp(mode.x)), 1 / max(curvature, 1)

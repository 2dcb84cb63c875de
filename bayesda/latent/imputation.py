"""Expected statistics of a table whose values are missing at random, by EM (Dempster, Laird and Rubin, 1977).

Each missing value is replaced by its conditional mean given its row and class, and its conditional covariance is added
to the scatter. Let A_k be the sum of those covariances in class k, and P the inverse of its Sigma. The information on
mu_k in the observed cells is

    I_k = n_k P - P A_k P

so the means take a Newton step, and converge immediately for any fraction of missing cells. Everything that is
estimated from the data before sampling is estimated from these statistics.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayesda.latent.factor_model import shrink_to_factor_model
from bayesda.latent.mean_noise import compute_excess_noise
from bayesda.plan import WELL_CONDITIONED_ROWS_PER_FEATURE
from bayesda.statistics.marginalization import MissingPatterns
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import (
    BETWEEN_CLASS_VARIANCE_FRACTION,
    RELATIVE_ROUNDING_ERROR,
    MissingValueStatistics,
    ObservedMoments,
    Statistics,
    summarize_rows,
)
from bayesda.utils.arrays import Array
from bayesda.utils.constants import SMALL_SAMPLE_ROW_COUNT


def count_stable_covariance_rows(feature_count: int) -> int:
    """Return the number of rows that give a stable covariance. EM uses it as the weight of a shrinkage target."""
    return WELL_CONDITIONED_ROWS_PER_FEATURE * feature_count + SMALL_SAMPLE_ROW_COUNT


@dataclass(frozen=True)
class ImputationUnits:
    """The standardization used for imputation.

    `column_indices` (p,) are the non-constant columns, which have a `scale` (p,). Every column has a `center` (P,). In
    these units a class mean has the `prior_variances` (p,): 1 plus the variance of the observed class means.
    """

    column_indices: Array
    center: Array
    scale: Array
    prior_variances: Array

    @classmethod
    def from_observed_moments(cls, observed: ObservedMoments) -> ImputationUnits:
        """Compute the units from the `observed` moments only, so that imputed values cannot affect them."""
        center, is_observed = observed.column_means, observed.counts > 0
        between_variance = (is_observed * (observed.means - center) ** 2).sum(axis=0) / is_observed.sum(axis=0).clip(1)
        within_variance = observed.sums_of_squares.sum(axis=0) / (observed.counts - is_observed).sum(axis=0).clip(1)
        rounding_variance = (RELATIVE_ROUNDING_ERROR * center) ** 2
        variance = np.where(
            within_variance > rounding_variance,
            within_variance,
            BETWEEN_CLASS_VARIANCE_FRACTION * between_variance * (between_variance > rounding_variance),
        )
        column_indices = np.flatnonzero(variance)
        return cls(
            column_indices,
            center,
            np.sqrt(variance[column_indices]),
            1 + between_variance[column_indices] / variance[column_indices],
        )

    def standardize(self, values: Array) -> Array:
        """Map rows or means (n, P) to (n, p)."""
        return (values[:, self.column_indices] - self.center[self.column_indices]) / self.scale

    def standardize_observed_means(self, observed: ObservedMoments) -> Array:
        """Return the standardized means (K, p) of the `observed` cells, or 0 where a class has none."""
        return np.where(observed.counts[:, self.column_indices] > 0, self.standardize(observed.means), 0)

    def standardize_products(self, matrices: Array) -> Array:
        """Standardize scatter or covariance `matrices` (K, P, P), giving (K, p, p)."""
        return matrices[:, self.column_indices[:, None], self.column_indices] / np.outer(self.scale, self.scale)

    def restore(self, z: Array) -> Array:
        """Invert `standardize`. Columns outside `column_indices` are set to their `center`."""
        values = np.tile(self.center, (len(z), 1))
        values[:, self.column_indices] += z * self.scale
        return values

    def restore_products(self, matrices: Array) -> Array:
        """Invert `standardize_products`."""
        restored = np.zeros((len(matrices), len(self.center), len(self.center)))
        restored[:, self.column_indices[:, None], self.column_indices] = matrices * np.outer(self.scale, self.scale)
        return restored


@dataclass(frozen=True)
class ImputationModel:
    """The class Gaussians that impute missing values: `location` (K, p) and `covariance` (K, p, p), in `units`."""

    units: ImputationUnits
    location: Array
    covariance: Array

    @classmethod
    def from_observed_means(cls, template: Statistics) -> ImputationModel:
        """Return an initial model with independent features, centered at the observed class means of `template`."""
        units = ImputationUnits.from_observed_moments(template.observed)
        location = units.standardize_observed_means(template.observed)
        return cls(units, location, np.tile(np.eye(len(units.column_indices)), (len(location), 1, 1)))

    @classmethod
    def from_statistics(cls, statistics: Statistics, units: ImputationUnits | None = None) -> ImputationModel:
        """Run the M step. Each class's covariance is shrunk toward the pooled one, and that toward a factor model."""
        units = units or ImputationUnits.from_observed_moments(statistics.observed)
        p = len(units.column_indices)
        scatter = units.standardize_products(statistics.get_dense_scatter())
        pooled = _estimate_pooled_covariance(statistics, scatter.sum(axis=0))[0]
        pooling_weight = count_stable_covariance_rows(p)
        covariance = (scatter + pooling_weight * pooled) / (np.maximum(statistics.counts - 1, 0) + pooling_weight)[
            :, None, None
        ]
        return cls(units, units.standardize(statistics.means) * (statistics.counts > 0)[:, None], covariance)

    @cached_property
    def precision(self) -> Array:
        """Return the precision matrices P, (K, p, p)."""
        return np.linalg.inv(self.covariance)

    def compute_expected_statistics(
        self, rows: Rows, template: Statistics, patterns: MissingPatterns | None = None
    ) -> Statistics:
        """Run the E step on `rows`. `template` supplies the classes, the columns and the observed moments."""
        from bayesda.kernels import missing_values as kernel

        z = self.units.standardize(rows.values)
        patterns = patterns or self.find_patterns(rows)
        z = np.ascontiguousarray(np.where(np.isnan(z), self.location[rows.codes], z))
        imputed_scatter = np.zeros_like(self.covariance)
        pattern_classes = patterns.get_class_indices(rows.codes)
        gaussian_parameters = (np.ascontiguousarray(self.location), self.precision)
        kernel.impute_missing_cells(
            z,
            np.array(rows.weights, float),
            *patterns,
            pattern_classes,
            *gaussian_parameters,
            imputed_scatter,
            None,
            kernel.allocate_pattern_scratch(z.shape[1]),
        )
        values = np.where(np.isnan(rows.values), self.units.restore(z), rows.values)
        completed = summarize_rows(values, rows.codes, rows.weights, template.labels, template.columns)
        if template.missing is None:
            return completed
        imputed_scatter = self.units.restore_products(imputed_scatter)
        missing = replace(template.missing, imputed_scatter=imputed_scatter)
        return replace(
            completed, scatter=completed.get_dense_scatter() + imputed_scatter, factors=None, missing=missing
        )

    def find_patterns(self, rows: Rows) -> MissingPatterns:
        """Return the missing-value patterns of `rows` in the non-constant columns, by class."""
        return MissingPatterns.from_mask(np.isnan(rows.values[:, self.units.column_indices]), rows.codes)

    def reimpute_unmeasured_columns(self, statistics: Statistics) -> Statistics:
        """Run the E step from `statistics` without their rows, for the columns that a class never observed."""
        is_unmeasured = (statistics.observed.counts[:, self.units.column_indices] == 0) & (statistics.counts > 0)[
            :, None
        ]
        if statistics.missing is None or not is_unmeasured.any():
            return statistics
        means = self.units.standardize(statistics.means)
        scatter = self.units.standardize_products(statistics.get_dense_scatter())
        previous_imputed_scatter = statistics.missing.imputed_scatter
        imputed_scatter = (
            np.zeros_like(scatter)
            if previous_imputed_scatter is None
            else self.units.standardize_products(previous_imputed_scatter)
        )
        for k in np.flatnonzero(is_unmeasured.any(axis=1)):
            mask = is_unmeasured[k]
            conditional = np.zeros_like(scatter[k])
            conditional[np.ix_(mask, mask)] = np.linalg.inv(self.precision[k][np.ix_(mask, mask)])
            regression = (np.eye(len(mask)) - conditional @ self.precision[k]) * ~mask
            means[k] = self.location[k] + regression @ (means[k] - self.location[k])
            for matrices in (scatter, imputed_scatter):
                matrices[k] = regression @ matrices[k] @ regression.T + statistics.counts[k] * conditional
        return replace(
            statistics,
            means=self.units.restore(means),
            scatter=self.units.restore_products(scatter),
            factors=None,
            missing=replace(statistics.missing, imputed_scatter=self.units.restore_products(imputed_scatter)),
        )

    def compute_mean_covariance(self, counts: Array, imputed_scatter: Array | None) -> Array:
        """Return (I_k + prior precision)^-1, shaped (K, p, p). `imputed_scatter` is A, in the user's units."""
        information = counts[:, None, None] * self.precision
        if imputed_scatter is not None:
            # With Sigma = F F', the eigenvalues of F^-1 A F^-T are the information lost per direction, in rows.
            whitener = np.linalg.inv(np.linalg.cholesky(self.covariance))
            lost_counts, axes = np.linalg.eigh(
                whitener @ self.units.standardize_products(imputed_scatter) @ whitener.mT
            )
            directions = whitener.mT @ axes
            information = directions * np.maximum(counts[:, None] - lost_counts, 0)[:, None] @ directions.mT
        return np.linalg.inv(information + np.diag(1 / self.units.prior_variances))

    def update_parameters(self, expected: Statistics, imputed_scatter: Array | None) -> ImputationModel:
        """Run the M step, with a Newton step for the means. `imputed_scatter` is A of the rows that are reimputed."""
        updated = ImputationModel.from_statistics(expected, self.units)
        counts = expected.counts[:, None, None]
        information = counts * self.precision
        if imputed_scatter is not None:
            information -= self.precision @ self.units.standardize_products(imputed_scatter) @ self.precision
        gradient = np.matvec(counts * self.precision, updated.location - self.location)
        gradient -= self.location / self.units.prior_variances
        step = np.linalg.solve(information + np.diag(1 / self.units.prior_variances), gradient[..., None])
        return replace(updated, location=self.location + step[..., 0])

    def compute_max_change(self, other: ImputationModel) -> float:
        """Return the max change in a mean or covariance, or 0.1 x the relative change in a conditional variance."""
        relative_change = np.einsum("kjj->kj", self.precision) / np.einsum("kjj->kj", other.precision) - 1
        changes = (self.location - other.location, self.covariance - other.covariance, relative_change / 10)
        return max(float(np.abs(change).max(initial=0)) for change in changes)


def _estimate_pooled_covariance(statistics: Statistics, scatter: Array) -> tuple[Array, float]:
    """Return the shrunk covariance of the standardized pooled `scatter`, and the mean leverage of a row."""
    missing, df, p = statistics.missing, max(statistics.within_df, 1), len(scatter)
    if missing is None or missing.has_factor_target:
        return shrink_to_factor_model(scatter, df, np.inf if missing is None else missing.max_shrinkage)
    squared_correlation_sum = ((scatter**2).sum() - (scatter.diagonal() ** 2).sum()) / df**2
    shrinkage = min(max(p * (p - 1) / max(p + squared_correlation_sum, 1), 1), missing.max_shrinkage)
    scale = scatter + shrinkage * np.eye(p)
    return scale / (df + shrinkage), np.linalg.solve(scale, scatter).trace() / df


def compute_excess_mean_noise(statistics: Statistics) -> Array:
    """Return the term (K, P) of `mean_noise.py` for expected `statistics`, in the user's units."""
    units, df = ImputationUnits.from_observed_moments(statistics.observed), max(statistics.within_df, 1)
    scatter = units.standardize_products(statistics.get_dense_scatter()).sum(axis=0)
    covariance, leverage = _estimate_pooled_covariance(statistics, scatter)
    precision = np.linalg.inv(covariance)
    residual_map = precision / precision.diagonal()
    # The means are new data to the regressions, so their variance is that of generalized cross-validation.
    variances = (residual_map * (scatter @ residual_map)).sum(axis=0) / df / max(1 - leverage, 1 / df) ** 2
    excess = np.zeros_like(statistics.means)
    excess[:, units.column_indices] = units.scale * compute_excess_noise(
        units.standardize(statistics.means) @ residual_map,
        variances,
        statistics.observed.counts[:, units.column_indices],
        statistics.counts,
    )
    return excess


def compute_mean_covariance_correction(statistics: Statistics, missing: MissingValueStatistics) -> Array:
    """Return the covariance (K, P, P) that missing values add to each class mean, in the user's units."""
    imputation_model = ImputationModel.from_statistics(statistics)
    incomplete_covariance = imputation_model.compute_mean_covariance(statistics.counts, missing.imputed_scatter)
    correction = imputation_model.units.restore_products(
        incomplete_covariance - imputation_model.compute_mean_covariance(statistics.counts, None)
    )
    return correction + compute_slope_variance_correction(statistics, imputation_model)[..., None] * np.eye(
        len(statistics.columns)
    )


def compute_slope_variance_correction(statistics: Statistics, imputation_model: ImputationModel) -> Array:
    """Return the variance (K, P) that uncertainty in the slopes of the imputation adds to each mean.

    If missingness depends on other columns, imputation shifts a mean by some s from the mean of its observed cells. A
    regression on n_j rows estimates that shift with the variance s^2 (1 - R^2) / (R^2 n_j).
    """
    observed, column_indices = statistics.observed, imputation_model.units.column_indices
    unexplained = 1 / (
        np.einsum("kjj->kj", imputation_model.precision) * np.einsum("kjj->kj", imputation_model.covariance)
    )
    shifts = (statistics.means - observed.means) * (observed.counts > 0)
    correction = np.zeros_like(shifts)
    correction[:, column_indices] = (
        shifts[:, column_indices] ** 2
        * unexplained
        / (1 + (1 - unexplained) * observed.counts[:, column_indices].sum(axis=0))
    )
    return correction

"""Missing values as a latent variable: imputed by EM or, with more features than rows, by its factor model alone."""

from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from bayesda.latent.expectation_maximization import MAX_DATASET_PASSES, LatentVariable, run_em
from bayesda.latent.factor_model import FactorFit, complete_residuals, compute_cell_df
from bayesda.latent.imputation import ImputationModel, ImputationUnits
from bayesda.latent.mean_noise import compute_excess_noise
from bayesda.plan import ASYMPTOTIC_ROWS_PER_FEATURE, WELL_CONDITIONED_ROWS_PER_FEATURE, imputes_by_regression
from bayesda.statistics.collinearity import (
    ROUNDED_COLLINEARITY_TOLERANCE,
    find_independent_columns,
    order_dependent_columns_last,
)
from bayesda.statistics.marginalization import MissingPatterns
from bayesda.statistics.merging import align_statistics, merge_statistics
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import Statistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import CONVERGENCE_TOLERANCE, MIN_VARIANCE_DF, POSITIVE_FLOOR
from bayesda.utils.threads import serial_blas

# The iteration limit after a warm start. The first iterations make nearly all of the change.
_WARM_START_ITERATIONS = 3


@dataclass(frozen=True)
class MissingValues(LatentVariable):
    """Cells that are missing at random.

    `template` has the observed moments of the rows in the batches, and `earlier` the statistics of rows that are no
    longer available. `imputation_model` is None if no iteration is needed. `patterns` is a cache for a single batch.
    """

    template: Statistics
    earlier: list[Statistics]
    imputation_model: ImputationModel | None = None
    patterns: MissingPatterns | None = None
    tolerance: float = CONVERGENCE_TOLERANCE

    @classmethod
    def from_rows(
        cls, rows: Rows, template: Statistics, earlier: Statistics | None, warm_start: ImputationModel | None = None
    ) -> MissingValues:
        """Initialize EM; see `compute_complete_statistics` for the parameters. Complete or wide data skip iteration."""
        batch = rows.summarize(template)
        components = [] if earlier is None else [earlier]
        merged = reduce(merge_statistics, [*components, batch])
        if merged.missing is None:
            return cls(statistics=merged, template=batch, earlier=components, has_converged=True)
        with serial_blas():
            if merged.factors is not None or imputes_by_regression(
                merged.counts.sum(), (~merged.columns.is_indicator).sum()
            ):
                imputed = replace(impute_wide_rows(rows, merged).summarize(template), missing=batch.missing)
                centered = [_center_unmeasured_columns(component, merged) for component in components]
                return cls(reduce(merge_statistics, [*centered, imputed]), batch, components, has_converged=True)
            if batch.missing is not None and warm_start is not None and template.missing is not None:
                batch = replace(batch, missing=replace(template.missing, observed=batch.observed))
            elif batch.missing is not None:
                batch = record_collinearity(batch, rows)
        imputation_model = warm_start or ImputationModel.from_observed_means(merged)
        return cls(merged, batch, components, imputation_model, imputation_model.find_patterns(rows))

    def compute_expected_statistics(self, rows: Rows) -> Statistics:
        assert self.imputation_model is not None
        return (
            self.imputation_model.compute_expected_statistics(rows, self.template, self.patterns)
            if len(rows)
            else self.template
        )

    def update_state(self, expected: Statistics) -> MissingValues:
        assert self.imputation_model is not None
        imputed_scatter = None if expected.missing is None else expected.missing.imputed_scatter
        if self.template.missing is not None:  # merging counted the template's observed moments once per batch
            expected = replace(expected, missing=replace(self.template.missing, imputed_scatter=imputed_scatter))
        batches = [expected] if expected.counts.any() else []
        statistics = reduce(
            merge_statistics, [*map(self.imputation_model.reimpute_unmeasured_columns, self.earlier), *batches]
        )
        imputation_model = self.imputation_model.update_parameters(statistics, imputed_scatter)
        has_converged = imputation_model.compute_max_change(self.imputation_model) < self.tolerance
        return replace(self, statistics=statistics, imputation_model=imputation_model, has_converged=has_converged)

    def extend_to_dataset(self, subsample: Rows, template: Statistics) -> MissingValues:
        if template.missing is None:
            return MissingValues(template, template, [], has_converged=True)
        template = record_collinearity(template, subsample)
        imputation_model = ImputationModel.from_statistics(
            self.statistics, ImputationUnits.from_observed_moments(template.observed)
        )
        tolerance = 0.5 / np.sqrt(template.counts.max())  # half a standard error
        return MissingValues(
            template, template, [], imputation_model, max_iterations=MAX_DATASET_PASSES, tolerance=tolerance
        )


def compute_complete_statistics(
    rows: Rows, template: Statistics, earlier: Statistics | None = None, warm_start: ImputationModel | None = None
) -> Statistics:
    """Return the expected Gaussian statistics of `rows` and `earlier`, in the classes and columns of `template`.

    `warm_start` is a model fitted to `template`, whose rows must then be mostly the same as `rows`.
    """
    state = MissingValues.from_rows(rows, template, earlier, warm_start)
    if warm_start is not None:
        state = replace(state, max_iterations=_WARM_START_ITERATIONS)
    return run_em(state, rows).statistics


def add_statistics(first: Statistics, second: Statistics) -> Statistics:
    """Merge `first` and `second`, and reimpute any column that only one of them has observed."""
    merged = merge_statistics(first, second)
    if merged.missing is None:
        return merged
    components = [align_statistics(component, merged.labels, merged.columns) for component in (first, second)]
    if merged.factors is not None:
        return reduce(merge_statistics, map(partial(_center_unmeasured_columns, merged=merged), components))
    no_rows = Rows(np.empty((0, len(merged.columns))), np.empty(0, int), np.empty(0))
    return run_em(
        MissingValues(merged, no_rows.summarize(merged), components, ImputationModel.from_observed_means(merged)),
        no_rows,
    ).statistics


def validate_imputation_is_stable(statistics: Statistics, advice: str) -> None:
    """Raise ValueError, ending with `advice`, if `statistics` were imputed from too few rows to add more rows to them.

    Imputing a fraction f of the cells from df rows of p columns biases the covariance by about f min(p / df, 1).
    Statistics cannot be imputed again, so that bias would persist in a sum of any size. A column that a class never
    observed does not count, unless the data are wide, because `add_statistics` does impute it again.
    """
    if statistics.missing is None:
        return
    observed_counts, row_count = statistics.observed.counts, statistics.counts.sum()
    is_final = (observed_counts > 0) | (statistics.factors is not None)
    imputed_count = ((statistics.counts[:, None] - observed_counts) * is_final).sum()
    min_df = ASYMPTOTIC_ROWS_PER_FEATURE * imputed_count / row_count
    if max(statistics.within_df, len(statistics.columns)) < min_df:
        raise ValueError(
            f"Cannot add rows to the statistics of {row_count:.0f} rows with {imputed_count:.0f} missing values. "
            "Those values were imputed from too few rows to be reliable, and the statistics do not allow imputing "
            f"them again. At that rate of missing values, at least {np.ceil(min_df + len(statistics.labels)):.0f} "
            f"rows are needed. {advice}"
        )


def _center_unmeasured_columns(component: Statistics, merged: Statistics) -> Statistics:
    return replace(
        component, means=np.where(component.observed.counts > 0, component.means, merged.observed.column_means)
    )


def record_collinearity(template: Statistics, rows: Rows) -> Statistics:
    """Return `template` with the redundant columns and the shrinkage limit of `rows`, which imputation would hide."""
    assert template.missing is not None
    units = ImputationUnits.from_observed_moments(template.observed)
    is_numeric = ~template.columns.get_coded_mask(template.columns.one_hot_levels)[units.column_indices]
    z = units.standardize(rows.values[rows.weights > 0])[:, is_numeric]
    complete_rows = z[~np.isnan(z).any(axis=1)]
    # With fewer residual degrees of freedom, a linear identity among the columns may hold by chance.
    if not z.size or len(complete_rows) - 1 - z.shape[1] < MIN_VARIANCE_DF:
        return template
    center = complete_rows[0] + (complete_rows - complete_rows[0]).mean(axis=0)  # exact for a constant column
    scatter = (complete_rows - center).T @ (complete_rows - center)
    order = order_dependent_columns_last(scatter, 1 / (~np.isnan(z)).mean(axis=0))
    is_independent = find_independent_columns(scatter[np.ix_(order, order)], ROUNDED_COLLINEARITY_TOLERANCE)[
        np.argsort(order)
    ]
    is_redundant = np.zeros(len(template.columns), bool)
    for j in np.flatnonzero(~is_independent):  # the complete rows may be atypical, so test the identity on all rows
        slopes = np.linalg.solve(scatter[np.ix_(is_independent, is_independent)], scatter[is_independent, j])
        predictor_indices = np.flatnonzero(is_independent)[np.abs(slopes) > ROUNDED_COLLINEARITY_TOLERANCE**0.5]
        residuals = (z - center)[:, j] - (z - center)[:, predictor_indices] @ slopes[
            np.abs(slopes) > ROUNDED_COLLINEARITY_TOLERANCE**0.5
        ]
        is_redundant[units.column_indices[is_numeric][j]] = (
            np.nanmax(np.abs(residuals)) < 10 * ROUNDED_COLLINEARITY_TOLERANCE**0.5
        )
    max_shrinkage = np.inf
    if (
        len(complete_rows) >= WELL_CONDITIONED_ROWS_PER_FEATURE * z.shape[1] + len(template.labels)
        and is_independent.any()
    ):
        max_shrinkage = max(
            np.linalg.eigvalsh(scatter[np.ix_(is_independent, is_independent)])[0] / len(complete_rows),
            ROUNDED_COLLINEARITY_TOLERANCE,
        ) * len(z)
    return replace(
        template, missing=replace(template.missing, is_redundant=is_redundant, max_shrinkage=float(max_shrinkage))
    )


def impute_wide_rows(rows: Rows, statistics: Statistics) -> Rows:
    """Return complete rows whose statistics estimate those of `rows`, under the model of `factor_model.py`.

    A missing cell gets its class mean plus its common term. The scatter of wide data has too low a rank to include the
    conditional variance of that cell, so `complete_residuals` supplies it. The class means lose the noise of
    `mean_noise.py`. `statistics` has the observed moments of `rows` and of any earlier rows.
    """
    is_used = rows.weights > 0
    units = ImputationUnits.from_observed_moments(observed := statistics.observed)
    z = units.standardize(rows.values[is_used])
    if not np.isnan(z).any():
        return replace(rows, values=np.where(np.isnan(rows.values), units.center, rows.values))
    row_ids, first_indices = _find_distinct_rows(z, rows.codes[is_used])
    z, class_indices = z[first_indices], rows.codes[is_used][first_indices]
    class_weights = np.zeros((len(statistics.labels), len(z)))
    class_weights[class_indices, np.arange(len(z))] = np.bincount(row_ids, rows.weights[is_used])
    observed_counts = observed.counts[:, units.column_indices]
    fit = FactorFit.from_rows(z, class_weights, units.standardize_observed_means(observed), observed_counts)

    cell_df, row_df = (compute_cell_df(class_weights, mask) for mask in (~np.isnan(z), np.ones((len(z), 1))))
    # Fitting the loadings leaves these fractions of the residual variance, in an incomplete and a complete column.
    observed_df, complete_df, complete_fraction = cell_df.sum(axis=0), row_df.sum(), 1 - fit.fitted_fraction
    observed_fraction = (observed_df + POSITIVE_FLOOR) / (
        observed_df + POSITIVE_FLOOR + complete_df * fit.fitted_fraction / complete_fraction
    )
    variances = class_weights.sum(axis=0) @ fit.residuals**2 / (observed_df * observed_fraction).clip(POSITIVE_FLOOR)
    means = fit.means - compute_excess_noise(
        fit.means - fit.means @ fit.loadings.T @ fit.loadings,
        variances,
        observed_counts * observed_fraction,
        statistics.counts * complete_fraction,
    )
    residuals = complete_residuals(
        fit.residuals * np.sqrt(complete_fraction / observed_fraction), np.isnan(z), class_weights, cell_df
    )
    class_totals = class_weights.sum(axis=1, keepdims=True).clip(POSITIVE_FLOOR)
    means -= class_weights @ (residuals - fit.residuals) / class_totals  # completion must not move the means
    values = np.zeros(rows.values.shape)
    values[is_used] = units.restore(means[class_indices] + fit.common + residuals)[row_ids]
    return replace(rows, values=values)


def _find_distinct_rows(z: Array, class_indices: Array) -> tuple[Array, Array]:
    """Return an id (n,) that is equal for equal rows of a class, and the index of the first row with each id."""
    ids: dict[tuple[int, bytes], int] = {}
    keys = zip(class_indices.tolist(), (row.tobytes() for row in np.where(np.isnan(z), np.inf, z)), strict=True)
    row_ids = np.array([ids.setdefault(key, len(ids)) for key in keys])
    return row_ids, np.unique(row_ids, return_index=True)[1]

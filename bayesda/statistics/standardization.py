"""Construction of the working space, and conversion of class statistics to it."""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from bayesda.plan import MAX_INDICATOR_AXES, uses_low_rank_scatter
from bayesda.statistics.collinearity import (
    ROUNDED_COLLINEARITY_TOLERANCE,
    find_independent_columns,
    find_required_columns,
)
from bayesda.statistics.feature_space import DenseSpace, FeatureSpace, ProjectedSpace, StandardizedStatistics
from bayesda.statistics.sufficient_statistics import BETWEEN_CLASS_VARIANCE_FRACTION, CANCELLATION_TOLERANCE, Statistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import MIN_STANDARDIZED_VARIANCE

# A variance estimated with fewer degrees of freedom than this may be several times too small, and its column would then
# dominate every prediction. Such a column is used only if the other columns have similarly few.
_MIN_OBSERVED_DF = 8


class PriorDirections(NamedTuple):
    """The user-supplied `centers` (1 or K, p) and standard deviations `sd` (p,) of a prior, if any.

    `vectors` (m, p) are other standardized directions that the prior treats individually, most important first.
    """

    centers: Array | None = None
    sd: Array | None = None
    vectors: Array = np.zeros(0)


def standardize_statistics(
    statistics: Statistics,
    parent: FeatureSpace | None = None,
    get_prior_directions: Callable[[FeatureSpace], PriorDirections] | None = None,
) -> tuple[FeatureSpace, StandardizedStatistics]:
    """Center on the mean of the class means, and divide by the pooled within-class sd.

    Parameters
    ----------
    parent
        For a refit to a subset of the rows: the space of the full fit, whose columns are reused.
    get_prior_directions
        Returns the prior's `PriorDirections` for a standardized space. Only a `ProjectedSpace` requires them.
    """
    varies = statistics.find_varying_columns()
    variance = _compute_pooled_variance(statistics, varies)
    column_indices = _select_candidate_columns(statistics, variance) if parent is None else parent.column_indices
    if not len(column_indices):
        raise ValueError(
            "Every column of X is constant or has only missing values, so the classes cannot be discriminated."
        )
    center = statistics.center[column_indices]
    scale = np.sqrt(variance[column_indices])
    if parent is not None:
        scale = np.where(scale > CANCELLATION_TOLERANCE * parent.scale, scale, parent.scale)

    if statistics.factors is not None and _is_wide(statistics.factors, statistics.columns.is_indicator[column_indices]):
        full_space = DenseSpace(column_indices, center, scale)
        is_indicator = statistics.columns.is_indicator[column_indices]
        is_indicator &= is_indicator.sum() <= MAX_INDICATOR_AXES
        column_indices, center, scale = column_indices[~is_indicator], center[~is_indicator], scale[~is_indicator]
        directions = (
            PriorDirections()
            if get_prior_directions is None
            else get_prior_directions(DenseSpace(column_indices, center, scale))
        )
        centers = center[None] if directions.centers is None else directions.centers
        scale = scale if directions.sd is None else directions.sd
        # One direction is reserved for the last axis, which represents the null space.
        max_extra_axes = len(column_indices) - sum(map(len, statistics.factors)) - 1
        extra_vectors = np.vstack(
            [
                (centers[1:] - centers[0]) / scale,
                directions.vectors.reshape(-1, len(column_indices))[:max_extra_axes],
            ]
        )
        projection = _project_statistics(statistics, DenseSpace(column_indices, centers[0], scale), extra_vectors)
        return _add_indicator_axes(statistics, projection[0], full_space) if is_indicator.any() else projection

    means = _standardize_means(statistics, DenseSpace(column_indices, center, scale))
    inverse_scale = varies[:, column_indices] / scale  # zero where there is only rounding error
    scatter = statistics.get_dense_scatter(column_indices) * inverse_scale[:, :, None] * inverse_scale[:, None, :]
    if (
        parent is None
        and not (
            is_required := _find_required_coded_columns(scatter.sum(axis=0), means, statistics, column_indices)
        ).all()
    ):
        column_indices, center, scale = column_indices[is_required], center[is_required], scale[is_required]
        means = means[:, is_required]
        scatter = scatter[:, is_required][:, :, is_required]
    means = np.ascontiguousarray(means)
    data = StandardizedStatistics(statistics.counts, means, np.ascontiguousarray(scatter), feature_means=means)
    return DenseSpace(column_indices, center, scale), data


def _select_candidate_columns(statistics: Statistics, variance: Array) -> Array:
    """Return the indices of the varying columns, except redundant or rarely observed ones and reference levels.

    The reference level of a categorical feature is its most frequent level.
    """
    columns = statistics.columns
    is_candidate = variance > 0
    if (missing := statistics.missing) is not None:
        df = (missing.observed.counts - 1).clip(0).sum(axis=0)
        is_candidate &= ~missing.is_redundant & (
            columns.is_indicator | (df >= min(_MIN_OBSERVED_DF, df[is_candidate].max(initial=0) / 2))
        )
    for j in np.unique(columns.input_indices[columns.get_coded_mask(columns.one_hot_levels)]):
        level_indices = np.flatnonzero(columns.input_indices == j)
        counts = np.round(statistics.counts[:, None] * statistics.means[:, level_indices], 6)
        # Ties are broken by the per-class counts, so that level names have no effect.
        is_candidate[level_indices[np.lexsort([*counts, counts.sum(axis=0)])[-1]]] = False
    return np.flatnonzero(is_candidate)


def _is_wide(factors: tuple[Array, ...], is_indicator: Array) -> bool:
    rank = sum(map(len, factors))
    has_many_columns = len(is_indicator) > rank and int(is_indicator.sum()) > MAX_INDICATOR_AXES
    return has_many_columns or uses_low_rank_scatter(rank, int((~is_indicator).sum()))


def _find_required_coded_columns(scatter: Array, means: Array, statistics: Statistics, column_indices: Array) -> Array:
    """Apply `find_required_columns`, treating the indicator columns of each categorical feature as a unit.

    Level names therefore have no effect. A categorical feature is dropped if it duplicates an earlier one.
    """
    columns = statistics.columns
    is_required = columns.get_coded_mask(columns.one_hot_levels)[column_indices]
    if (is_tested := ~is_required).any():
        is_required[is_tested] = find_required_columns(
            scatter[np.ix_(is_tested, is_tested)], means[:, is_tested], statistics
        )
    blocks = [
        np.flatnonzero(columns.input_indices[column_indices] == j)
        for j in np.unique(columns.input_indices[column_indices][~is_tested])
    ]
    total = scatter + means.T @ means if len(blocks) > 1 else scatter
    for earlier, later in combinations(blocks, 2):
        if len(earlier) == len(later):
            pair_indices = np.r_[earlier, later]
            pair_scatter = total[np.ix_(pair_indices, pair_indices)]
            is_independent = find_independent_columns(pair_scatter, ROUNDED_COLLINEARITY_TOLERANCE)
            is_required[later] &= is_independent[len(earlier) :].any()
    return is_required


def _compute_pooled_variance(statistics: Statistics, varies: Array) -> Array:
    """Return each column's within-class variance (p,), or 0 for a column that is constant over all rows."""
    within = (statistics.compute_sums_of_squares() * varies).sum(axis=0) / max(statistics.within_df, 1)
    offsets = (statistics.means - statistics.center) * (statistics.counts > 0)[:, None]
    between = (offsets**2).mean(axis=0)
    fallback = np.where(between > statistics.rounding_variance, BETWEEN_CLASS_VARIANCE_FRACTION * between, 0)
    return np.where(varies.any(axis=0), within, fallback)


def _standardize_means(statistics: Statistics, space: FeatureSpace) -> Array:
    """Return the standardized class means (K, p). The mean of an empty class is the center."""
    return np.where((statistics.counts > 0)[:, None], space.standardize(statistics.means), 0)


def _project_statistics(
    statistics: Statistics, dense_space: DenseSpace, extra_vectors: Array
) -> tuple[ProjectedSpace, StandardizedStatistics]:
    """Project onto the span of the means, `extra_vectors` (m, p) and scatter factors, using their Gram matrix."""
    assert statistics.factors is not None
    means = _standardize_means(statistics, dense_space)
    uses_all_columns = dense_space.n_features == len(statistics.columns)
    factors = (factor if uses_all_columns else factor[:, dense_space.column_indices] for factor in statistics.factors)
    vectors = np.vstack([means, extra_vectors, *factors])
    vectors[len(means) + len(extra_vectors) :] /= dense_space.scale
    gram = vectors @ vectors.T
    # Normalizing the vectors prevents a distant class from pushing the other eigenvalues below the rank tolerance.
    length = np.sqrt(np.maximum(gram.diagonal(), MIN_STANDARDIZED_VARIANCE))
    eigenvalues, left_vectors = np.linalg.eigh(gram / length / length[:, None])
    is_nonzero = eigenvalues > ROUNDED_COLLINEARITY_TOLERANCE * eigenvalues[-1]
    left_vectors = left_vectors[:, is_nonzero]
    singular_values = np.sqrt(eigenvalues[is_nonzero])
    basis = (left_vectors / singular_values / length[:, None]).T @ vectors

    coordinates = np.pad(length[:, None] * left_vectors * singular_values, ((0, 0), (0, 1)))  # 0 on the last axis
    ends = np.cumsum([len(means), len(extra_vectors), *map(len, statistics.factors)])
    projected_means, _, *projected_factors = np.split(coordinates, ends[:-1])
    scatter = np.stack([factor.T @ factor for factor in projected_factors])
    data = StandardizedStatistics(statistics.counts, np.array(projected_means, order="C"), scatter, feature_means=means)
    return ProjectedSpace(dense_space.column_indices, dense_space.center, dense_space.scale, basis), data


def _add_indicator_axes(
    statistics: Statistics, numeric_space: ProjectedSpace, full_space: DenseSpace
) -> tuple[ProjectedSpace, StandardizedStatistics]:
    """Prepend to the axes of `numeric_space` one axis for each other column of `full_space`."""
    assert statistics.factors is not None
    is_numeric = np.isin(full_space.column_indices, numeric_space.column_indices)
    center, scale, indicator_count = full_space.center.copy(), full_space.scale.copy(), int((~is_numeric).sum())
    center[is_numeric], scale[is_numeric] = numeric_space.center, numeric_space.scale
    basis = np.zeros((indicator_count + len(numeric_space.basis), full_space.n_features))
    basis[np.arange(indicator_count), ~is_numeric] = 1
    basis[indicator_count:, is_numeric] = numeric_space.basis
    space = ProjectedSpace(full_space.column_indices, center, scale, basis)
    feature_means = _standardize_means(statistics, space)
    means, *factors = (
        np.pad(vectors @ basis.T, ((0, 0), (0, 1)))  # 0 on the last axis
        for vectors in (feature_means, *(factor[:, space.column_indices] / scale for factor in statistics.factors))
    )
    scatter = np.stack([factor.T @ factor for factor in factors])
    return space, StandardizedStatistics(statistics.counts, means, scatter, feature_means)

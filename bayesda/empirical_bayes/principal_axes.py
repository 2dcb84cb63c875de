"""The leading principal axes of the pooled within-class correlations, which both default priors treat separately."""

import math

import numpy as np

from bayesda.distributions.covariance_potential import Basis
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.utils.arrays import Array

# An axis is leading if its variance exceeds this multiple of a feature's variance, and also the largest variance that
# uncorrelated features give by chance (Marchenko and Pastur, 1967).
MIN_PRINCIPAL_AXIS_VARIANCE = 2.0


def find_leading_axes(standardized: StandardizedStatistics) -> tuple[Array, Array]:
    """Return the variances (r,) and unit vectors (r, p) of the leading axes, in decreasing order of variance."""
    df = max(standardized.pooled_df, 1)
    variances, axes = np.linalg.eigh(standardized.pooled_scatter / df)
    min_variance = max(MIN_PRINCIPAL_AXIS_VARIANCE, (1 + np.sqrt(standardized.n_features / df)) ** 2)
    leading_indices = np.flatnonzero(variances > min_variance)[::-1]
    return variances[leading_indices], np.ascontiguousarray(axes.T[leading_indices])


def estimate_basis(standardized: StandardizedStatistics) -> Basis:
    """Return a basis in which each leading axis replaces the feature closest to it, and the others change little."""
    axes = find_leading_axes(standardized)[1]
    normals = np.empty_like(axes)
    for index, normal in enumerate(normals):
        # The earlier axes are now coordinates, so this one has no component along their features.
        pivot = np.abs(axes[index]).argmax()
        normal[:] = axes[index]
        normal[pivot] += np.sign(normal[pivot])
        normal /= np.linalg.norm(normal)
        axes = axes - 2 * np.outer(axes @ normal, normal)
    return Basis(normals)


def compute_variance_inflation(basis: Basis, df: float) -> Array:
    """Return the ratio (p,) of each coordinate's variance in new rows to that in the rows that gave `basis`.

    The other coordinates are residuals from r fitted axes. As in a regression, that ratio is (df + r) / (df - r).
    """
    axis_count, feature_count = basis.normals.shape
    inflation = np.full(feature_count, 1 + 2 * axis_count / max(df - axis_count, 1))
    inflation[np.abs(basis.normals).argmax(axis=1)] = 1
    return inflation


def compute_max_eta(basis: Basis) -> float:
    """Return the eta whose weight in rows is the number of correlations between the other coordinates of `basis`.

    The axes are uncorrelated with every coordinate by construction. With few features those zeros would give a large
    eta, under which the directions of the axes would have almost no uncertainty.
    """
    axis_count, feature_count = basis.normals.shape
    return 1 + math.comb(feature_count - axis_count, 2) / 2

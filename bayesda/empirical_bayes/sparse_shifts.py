"""A deterministic approximation to the horseshoe prior on the means, for the closed form.

In standardized units, with w_k = 1 / (1 / n_k + 1 / kappa),

    xbar_k ~ Normal(center + sum_j shift_kj b_j, N / w_k)
    shift_kj ~ Normal(0, tau^2 lambda_j^2 / w_k),   lambda_j ~ HalfCauchy(1),   tau ~ HalfCauchy(1)

The b_j are the features, then the principal axes whose variance exceeds that of noise. The shift along an axis has
a HalfCauchy(1) scale, whatever tau. All classes shift along b_j, or only class k: K + 1 equally probable cases. N is
the shrunk pooled scatter, scaled to match new rows, and kappa allows for dense differences.

The method is a form of expectation propagation (Minka, 2001). Each direction has a normal surrogate prior, or site.
The sites of the other directions give an estimate of its shift and a variance: the cavity distribution. Its site
variance is then set so that it shrinks that estimate as the horseshoe would. Tau and kappa are updated alongside.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dtrmm
from scipy.linalg.lapack import dtrtri
from scipy.special import softmax

from bayesda.distributions.gaussian import compute_psd_factor
from bayesda.empirical_bayes.center_errors import MatrixNormalError
from bayesda.empirical_bayes.held_out_variance import HeldOutMoments
from bayesda.empirical_bayes.shrinkage import (
    compute_mean_precisions,
    estimate_group_shrinkage,
    estimate_kappa_from_likelihood,
)
from bayesda.statistics.collinearity import ROUNDED_COLLINEARITY_TOLERANCE
from bayesda.statistics.feature_space import FeatureSpace, StandardizedStatistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import POSITIVE_FLOOR

# A fixed number of half steps, so that the result is a continuous function of the statistics.
_ITERATION_COUNT = 12
# The working space of wide data has an axis for this many features, so that their coefficients have full intervals.
_MAX_FEATURE_AXES = 32
# The grids of log(tau^2 lambda^2) and log tau^2 span this range. Half-Cauchy tails make its ends immaterial.
_LOG_VARIANCE_RANGE = (-24, 24)
_LOG_VARIANCES = np.arange(*_LOG_VARIANCE_RANGE, 2.0)
_BIN_EDGES = np.r_[-np.inf, (_LOG_VARIANCES[1:] + _LOG_VARIANCES[:-1]) / 2, np.inf]


class SparseShifts(NamedTuple):
    """The approximate posterior of the centers center + sum_j shift_kj b_j.

    Attributes
    ----------
    centers, kappa_0
        (K, p): their mean, in standardized features; and the weight of the normal prior about them.
    axis_shifts
        (K, q): the part of `centers` that lies along principal axes, in the working space.
    feature_ranking
        (p,): the indices of the features, from the least shrunk to the most.
    errors
        The errors that fixing the centers at their mean causes in the posterior of the class means.
    """

    centers: Array
    kappa_0: float
    axis_shifts: Array
    feature_ranking: Array
    errors: tuple[MatrixNormalError, ...]


class _Sites(NamedTuple):
    """The site variances (J,) at unit weight that match the shifts' posterior means, and their posterior variances.

    `sensitivities` (p,) are the derivatives of the features' posterior mean shifts with respect to their estimates.
    """

    variances: Array
    posterior_matched_variances: Array
    sensitivities: Array
    kappa: float


class _Precision(NamedTuple):
    """A symmetric matrix (p, p), as its `diagonal` and a function that multiplies rows (m, p) by it."""

    diagonal: Array
    multiply: Callable[[Array], Array]

    @classmethod
    def from_covariance(cls, variances: Array, axes: Array, axis_variances: Array) -> _Precision:
        """Invert diag(variances) + axes' diag(axis_variances) axes. For few `axes` (r, p), use Woodbury's identity."""
        if 2 * len(axes) >= len(variances):
            factor = np.sqrt(axis_variances)[:, None] * axes
            root = _invert_cholesky_factor(factor.T @ factor + np.diag(variances))
            return cls(np.einsum("ij,ij->j", root, root), lambda rows: rows @ root.T @ root)
        sd = np.sqrt(variances)
        scaled = axes / sd
        whitener = _invert_cholesky_factor(np.diag(1 / axis_variances) + scaled @ scaled.T)
        root = dtrmm(1.0, whitener, scaled.T, side=1, lower=True, trans_a=True, overwrite_b=True)  # (p, r), in place
        diagonal = np.maximum(1 - np.einsum("ij,ij->i", root, root), POSITIVE_FLOOR) / variances
        return cls(diagonal, lambda rows: (rows / sd - rows / sd @ root @ root.T) / sd)


def _invert_cholesky_factor(matrix: Array) -> Array:
    return dtrtri(np.linalg.cholesky(matrix), lower=True)[0]


@dataclass(frozen=True)
class _NoiseModel:
    """The covariance N = ridge I + axes' diag(variances) axes, for orthonormal `axes` (r, p) by decreasing variance.

    Attributes
    ----------
    spike_variances
        (R,): the squared lengths of the first R axes, which are directions of shifts.
    variance_ratios
        (p,): the factor, at least 1, by which N understates the variance of a feature given the others.
    moments
        Those of new rows, in the metric of the shrunk scatter.
    """

    ridge: float
    axes: Array
    variances: Array
    spike_variances: Array
    variance_ratios: Array
    moments: HeldOutMoments

    @classmethod
    def from_statistics(cls, standardized: StandardizedStatistics, basis: Array) -> _NoiseModel:
        """Estimate N from the pooled scatter. `basis` (q, p) has the working axes as standardized features."""
        p, df = standardized.n_features, standardized.pooled_df
        eigenvalues, axes = np.linalg.eigh(standardized.pooled_scatter)
        rounding_error = p * np.finfo(float).eps * eigenvalues[-1]
        shrinkage = max(estimate_group_shrinkage(standardized, shared=True)[0], rounding_error)
        moments = HeldOutMoments.from_eigenvalues(eigenvalues, df, p, shrinkage)
        axis_indices = np.flatnonzero(eigenvalues > rounding_error)[::-1]
        eigenvalues, axes, scale = eigenvalues[axis_indices], axes.T[axis_indices] @ basis, moments.mean_distance / p
        # An axis's squared length is its excess over the edge of the Marchenko-Pastur law, so it enters gradually.
        excess = (eigenvalues - eigenvalues.sum() / p * (1 + np.sqrt(p * moments.repeats / df)) ** 2) / df

        # Compare the held-out variance of each element of Psi^-1 x with its value under N.
        squared_loadings, spectrum = axes**2, eigenvalues + shrinkage
        null_fractions = np.maximum(1 - squared_loadings.sum(axis=0), 0)
        held_out = eigenvalues / spectrum**2 @ squared_loadings / (df * (1 - moments.mean_leverage) ** 2)
        expected = scale * (1 / spectrum @ squared_loadings + null_fractions / shrinkage)
        log_ratios = np.log(np.maximum(held_out / expected, 1))
        # Sampling error alone gives these the mean square 1 / df.
        log_ratios *= 1 - 1 / max(df * np.mean(log_ratios**2), 1)
        # The shrinkage suits the many small eigenvalues, and would understate the variance of a strong factor.
        variances = np.maximum(scale * eigenvalues, excess)
        return cls(scale * shrinkage, axes, variances, excess[excess > 0], np.exp(log_ratios), moments)

    @property
    def spike_directions(self) -> Array:
        """Return the b_j (R, p) of the principal axes."""
        return np.sqrt(self.spike_variances)[:, None] * self.axes[: len(self.spike_variances)]

    def multiply(self, rows: Array) -> Array:
        """Return `rows` (m, p) times N."""
        return self.ridge * rows + (rows @ self.axes.T * self.variances) @ self.axes

    def compute_precision(self, site_variances: Array) -> _Precision:
        """Return the inverse of C = N + sum_j site_variances_j b_j b_j'."""
        feature_sites, axis_sites = np.split(site_variances, [self.axes.shape[1]])
        variances = self.variances.copy()
        variances[: len(axis_sites)] += axis_sites * self.spike_variances
        return _Precision.from_covariance(self.ridge + feature_sites, self.axes, variances)


def _compute_horseshoe_weights(log_squared_scales: Array | float) -> Array:
    """Return the probabilities (..., grid) of log lambda^2 at `_LOG_VARIANCES`, for lambda ~ HalfCauchy(scale)."""
    return np.diff(np.arctan(np.exp((_BIN_EDGES - np.expand_dims(log_squared_scales, -1)) / 2))) * 2 / np.pi


_HORSESHOE_WEIGHTS = _compute_horseshoe_weights(_LOG_VARIANCES)


def _compute_shift_posterior(
    estimates: Array, variances: Array, precisions: Array, noise: _NoiseModel, df: float
) -> tuple[Array, Array]:
    """Return E[B] and Var[B] z^2 / (K - 1), each (J,), where B is the fraction of a direction's shift that is retained.

    The cavities have the means `estimates` (K, J), and the variances `variances` (J,) over `precisions` w_k (K,). Those
    have `df` degrees of freedom, so the likelihood is a Student t. Correlated features are less informative on tau than
    independent ones, so their log likelihood is scaled to the effective dimension.
    """
    p = len(noise.variance_ratios)
    squared_z_scores = precisions[:, None] * estimates**2 / variances
    squared_z_scores[:, :p] /= noise.variance_ratios
    contrast_count = len(precisions) - 1
    total = squared_z_scores.sum(axis=0)
    # The patterns: all classes differ, or only class k does. For two classes these coincide.
    explained, ranks = total[None], np.array([contrast_count])
    if contrast_count > 1:
        explained = np.vstack([total, squared_z_scores / (1 - precisions / precisions.sum())[:, None]])
        ranks = np.r_[contrast_count, np.ones(len(precisions))]
    shrinkage = variances[:, None] / (variances[:, None] + np.exp(_LOG_VARIANCES))
    unexplained = np.maximum(total - explained, 0)[..., None] + shrinkage * explained[..., None]
    log_likelihood = (ranks[:, None, None] * np.log(shrinkage) - (df + contrast_count) * np.log(df + unexplained)) / 2
    log_likelihood -= log_likelihood.max(axis=(0, 2), keepdims=True)
    likelihood = np.exp(log_likelihood).sum(axis=0)

    log_tau_posterior = noise.moments.effective_dimension * np.log(likelihood[:p] @ _HORSESHOE_WEIGHTS.T).mean(axis=0)
    log_tau_posterior += np.log(_compute_horseshoe_weights(0.0))
    likelihood[:p] *= _compute_horseshoe_weights(softmax(log_tau_posterior) @ _LOG_VARIANCES)
    likelihood[p:] *= _compute_horseshoe_weights(np.log(precisions.mean()))
    posterior = likelihood / likelihood.sum(axis=1, keepdims=True)
    mean = np.vecdot(posterior, shrinkage)
    return 1 - mean, np.vecdot(posterior, (shrinkage - mean[:, None]) ** 2) * total / contrast_count


def _estimate_dense_kappa(mean_squares: Array, counts: Array, dimension: float) -> float:
    """Estimate kappa from each class's residual mean square (K,) in units of N, over `dimension` dimensions."""

    def compute_log_likelihood(log_kappa: Array) -> Array:
        w = compute_mean_precisions(counts, log_kappa)
        return dimension * (np.log(w).sum(axis=1) - np.log(w.sum(axis=1)) - w @ mean_squares) / 2

    return estimate_kappa_from_likelihood(compute_log_likelihood, counts)


def _fit_sites(noise: _NoiseModel, means: Array, counts: Array, df: float) -> _Sites:
    """Update all sites in parallel, from a start at which kappa explains every difference between the `means`."""
    p, directions = means.shape[1], noise.spike_directions
    sites = variance_sites = np.zeros(p + len(directions))
    precisions, residual_dimension = counts, float(p)
    for _ in range(_ITERATION_COUNT):
        precision = noise.compute_precision(sites)
        gradients = precision.multiply(means - precisions @ means / precisions.sum())
        mean_squares = np.vecdot(gradients, noise.multiply(gradients)) / residual_dimension
        kappa = _estimate_dense_kappa(mean_squares, counts, residual_dimension * noise.moments.effective_dimension / p)
        precisions = 1 / (1 / counts + 1 / kappa)

        information = np.concatenate([precision.diagonal, np.vecdot(precision.multiply(directions), directions)])
        variances = np.maximum(1 / information - sites, ROUNDED_COLLINEARITY_TOLERANCE * sites)
        estimates = np.hstack([gradients, gradients @ directions.T]) / information
        estimates -= precisions @ estimates / precisions.sum()
        retained, excess_variance = _compute_shift_posterior(estimates, variances, precisions, noise, df)
        removed = np.maximum(1 - retained, POSITIVE_FLOOR)
        sites = (sites + variances * (1 / removed - 1)) / 2
        # These match the posterior variance, B + excess_variance, to first order, and are always positive.
        variance_sites = (variance_sites + variances * ((removed + excess_variance) / removed**2 - 1)) / 2
        residual_dimension = max(p - (variance_sites / (variance_sites + variances)).sum(), 1)
    return _Sites(sites, variance_sites, (retained + excess_variance)[:p], kappa)


def estimate_sparse_shifts(standardized: StandardizedStatistics, space: FeatureSpace) -> SparseShifts | None:
    """Approximate the posterior of the centers. Return None if there is one class, or no within-class variation."""
    p, is_present = standardized.n_features, standardized.counts > 0
    if is_present.sum() < 2 or standardized.pooled_df < 1 or not standardized.pooled_scatter.any():
        return None
    basis = space.to_features(np.eye(standardized.n_axes))
    noise = _NoiseModel.from_statistics(standardized, basis)
    repeats, counts, means = noise.moments.repeats, standardized.counts, standardized.feature_means
    sites = _fit_sites(noise, means[is_present], counts[is_present] / repeats, standardized.pooled_df / repeats)

    kappa = repeats * sites.kappa
    center = np.average(means, axis=0, weights=counts / (counts + kappa))
    offsets = is_present[:, None] * (means - center)
    gradients = noise.compute_precision(sites.variances).multiply(offsets)
    feature_sites, axis_sites = np.split(sites.variances, [p])
    axis_shifts = (gradients @ noise.spike_directions.T * axis_sites) @ noise.spike_directions
    # Each feature's shift responds to its offset less the part of that offset that the axes explain.
    explained = offsets - (noise.ridge + feature_sites) * gradients
    return SparseShifts(
        centers=center + gradients * feature_sites + axis_shifts,
        kappa_0=kappa,
        axis_shifts=(axis_shifts - sites.sensitivities.mean() * explained) @ basis.T,
        feature_ranking=np.argsort(-feature_sites, kind="stable"),
        errors=_build_errors(noise, sites, basis, counts, kappa),
    )


def find_shift_directions(standardized: StandardizedStatistics, space: FeatureSpace) -> Array:
    """Return vectors (m, p) for the working space of wide data to span: the centers, then the least shrunk features."""
    if (shifts := estimate_sparse_shifts(standardized, space)) is None:
        return np.zeros((0, space.n_features))
    return np.vstack([shifts.centers, shifts.feature_ranking[:_MAX_FEATURE_AXES, None] == np.arange(space.n_features)])


def _build_errors(
    noise: _NoiseModel, sites: _Sites, basis: Array, counts: Array, kappa: float
) -> tuple[MatrixNormalError, ...]:
    """Return the errors of the class means that arise from the shifts, and from their common center.

    The posterior mean of class k depends on its center with the weight kappa / (kappa + n_k). At unit weight, a shift
    has the posterior covariance N - N C^-1 N, where C includes the sites, and the center has the covariance N.
    """
    w, center_weights = counts * kappa / (counts + kappa), kappa / (counts + kappa)
    contrasts = (np.eye(len(w)) - w / w.sum()) * np.divide(1, np.sqrt(w), out=np.zeros_like(w), where=w > 0)
    precision, noise_rows = noise.compute_precision(sites.posterior_matched_variances), noise.multiply(basis)
    covariance = noise_rows @ basis.T
    regression = precision.multiply(noise_rows)
    retained = sites.posterior_matched_variances[: basis.shape[1]] * precision.diagonal
    removed = np.maximum(1 - retained, ROUNDED_COLLINEARITY_TOLERANCE)
    # A shift that may or may not be noise has more variance than any site gives it. The other shifts respond to it.
    surplus = np.maximum(sites.sensitivities - retained, 0)
    shift_covariance = covariance - regression @ noise_rows.T
    shift_covariance += (regression * (surplus / (removed * precision.diagonal))) @ regression.T
    shift_variances = (retained + surplus) * removed / precision.diagonal
    null_fractions = 1 - np.einsum("ij,ij->j", basis, basis)
    return tuple(
        MatrixNormalError(
            center_weights[:, None] * class_factor,
            compute_psd_factor(axis_covariance).T,
            np.sqrt(np.maximum(null_fractions * feature_variances, 0)),
        )
        for class_factor, axis_covariance, feature_variances in [
            (contrasts, shift_covariance, shift_variances),
            (np.full((len(w), 1), w.sum() ** -0.5), covariance, noise.ridge),
        ]
    )

"""Maps from log pi_k + log density in the working space to the classical scores, in the user's units.

    LDA: delta_k(x) = x' Sigma^-1 mu_k - mu_k' Sigma^-1 mu_k / 2 + log pi_k
    QDA: delta_k(x) = -(x - mu_k)' Sigma_k^-1 (x - mu_k) / 2 - log|Sigma_k| / 2 + log pi_k

A map takes the log joint densities, (K, n) or (K, n, S), and the rows z (n, q).
A row with missing values gets the score of its observed features. Categorical features add their score term.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from bayesda.distributions.categorical_regression import DiscreteRegression
from bayesda.distributions.gaussian import LOG_2PI, GaussianDraws, compute_gaussian_log_density
from bayesda.posterior.parameters import ParameterPosterior
from bayesda.statistics.feature_space import FeatureSpace
from bayesda.statistics.marginalization import IncompleteRows, WorkingRows
from bayesda.utils.arrays import Array, log_softmax

type DeltaMap = Callable[[Array, WorkingRows], Array]


class HasPrecision(Protocol):
    """A posterior or a set of draws, with the moments of Sigma."""

    def mean_precision(self) -> Array:
        """Return E[Sigma^-1], (G, q, q)."""

    def mean_log_det(self) -> Array:
        """Return E[log|Sigma|], (G,)."""


def select_classical_map(posterior: ParameterPosterior, space: FeatureSpace, *, per_draw: bool) -> DeltaMap:
    """Return the map of LDA if the log odds under `posterior` are linear, and otherwise the map of QDA."""
    if isinstance(regression := posterior.categorical_regression, DiscreteRegression):
        layout = regression.layout
        to_delta = select_classical_map(
            posterior.select_numeric(), layout.select_numeric_space(space), per_draw=per_draw
        )
        return lambda log_joint, z: to_delta(log_joint, layout.select_numeric_features(z))
    if not posterior.shared or posterior.nu is not None:
        return map_to_quadratic_scores(space)
    if per_draw and not posterior.base.n_null_dims:  # the draw scores of wide data are centered on the predictive
        return map_draws_to_linear_scores(space, posterior.draws)
    return map_to_linear_scores(space, posterior)


def map_to_quadratic_scores(space: FeatureSpace) -> DeltaMap:
    """Return the map to the QDA score, which is the log joint density without the term -p/2 log(2 pi)."""
    shifts = LOG_2PI / 2 - np.log(space.scale)

    def convert_to_delta(log_joint: Array, z: WorkingRows) -> Array:
        shift = ~z.is_missing @ shifts if isinstance(z, IncompleteRows) else shifts.sum(keepdims=True)
        return log_joint + shift.reshape(-1, *[1] * (log_joint.ndim - 2))

    return convert_to_delta


def map_to_linear_scores(space: FeatureSpace, covariances: HasPrecision) -> DeltaMap:
    """Return the map to the LDA score: the log joint density minus the posterior mean of log Normal(x | 0, Sigma)."""
    precision = covariances.mean_precision()[0]
    log_det = covariances.mean_log_det()[0]

    def convert_to_delta(log_joint: Array, z: WorkingRows) -> Array:
        x = (z.zero_filled if isinstance(z, IncompleteRows) else z) - space.score_origin
        distances = np.vecdot(x @ precision, x)
        if isinstance(z, IncompleteRows):
            marginal = z.compute_marginal_correction(precision[None], space.score_origin[None, None])
            common_term = compute_gaussian_log_density(
                distances - marginal.reduction, log_det + marginal.log_det, z.n_observed
            )
        else:
            common_term = compute_gaussian_log_density(distances, log_det, space.n_features)
        return log_joint - common_term.reshape(-1, *[1] * (log_joint.ndim - 2))

    return convert_to_delta


def map_draws_to_linear_scores(space: FeatureSpace, draws: GaussianDraws) -> DeltaMap:
    """Return the map to the LDA score under each of `draws`.

    `GaussianDraws.compute_scores` is already linear, but centered at z = 0. Centering at the origin o of the user's
    units adds (o / 2 - z)' Sigma^-1 o.
    """
    whitened_origin = draws.whitener[0] @ space.score_origin
    precision_origin = np.vecmat(whitened_origin, draws.whitener[0])
    half_squared_norm = (whitened_origin**2).sum(axis=1) / 2

    def convert_to_delta(scores: Array, z: WorkingRows) -> Array:
        if isinstance(z, IncompleteRows):
            return (
                scores
                + draws.center_at_point(np.zeros(1)).compute_log_density(z)
                - draws.center_at_point(space.score_origin).compute_log_density(z)
            )
        return scores + (half_squared_norm - z @ precision_origin.T)

    return convert_to_delta


def map_to_log_probability(log_joint: Array, z: WorkingRows) -> Array:
    """Normalize `log_joint` over the classes, for a rule that has no single density."""
    return log_softmax(log_joint)


def map_to_log_joint(log_joint: Array, z: WorkingRows) -> Array:
    """Return `log_joint` unchanged, for a user-defined model, whose scores are its log densities."""
    return log_joint

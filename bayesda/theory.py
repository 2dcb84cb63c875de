"""Theoretical error rates for two equally likely Gaussian classes with a common covariance matrix."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from bayesda.utils.arrays import Array

__all__ = ["bayes_error", "kolmogorov_error"]


def _read_non_negative(values: ArrayLike, name: str) -> Array:
    if not ((array := np.asarray(values, float)) >= 0).all():
        raise ValueError(f"{name} must not be negative or NaN.")
    return array


def bayes_error(gamma: ArrayLike) -> Array:
    """Return the Bayes error, which is the lowest error rate that any classifier can have.

    It applies to two equally likely Gaussian classes with a common covariance matrix. It equals `Phi(-gamma / 2)`,
    where Phi is the standard normal distribution function.

    Parameters
    ----------
    gamma : array-like
        The Mahalanobis distance between the two class means.

    Returns
    -------
    ndarray
        The error rate, with the shape of `gamma`.

    Examples
    --------
    >>> from bayesda import theory
    >>> theory.bayes_error([0, 2]).round(3).tolist()
    [0.5, 0.159]
    """
    return ndtr(-_read_non_negative(gamma, "gamma") / 2)


def kolmogorov_error(gamma: ArrayLike, alpha: ArrayLike, covariance: Literal["known", "estimated"] = "known") -> Array:
    """Return the error rate of classical LDA in the limit of many features and proportionally many rows.

    It applies to two equally likely Gaussian classes with a common covariance matrix, whose means are estimated from
    samples of equal size. The excess over `bayes_error` is the cost of estimating the parameters.

    Parameters
    ----------
    gamma : array-like
        The Mahalanobis distance between the two class means.
    alpha : array-like
        The number of features divided by the number of rows per class. It is broadcast against `gamma`.
    covariance : {"known", "estimated"}, default "known"
        Whether the rule uses the true covariance matrix or the pooled sample covariance matrix. The latter is singular
        for an `alpha` above 2, which raises ValueError.

    Returns
    -------
    ndarray
        The error rate for each pair of `gamma` and `alpha`.

    Notes
    -----
    With a known covariance matrix, the error is `Phi(-gamma^2 / (2 sqrt(gamma^2 + 2 alpha)))`, where Phi is the
    standard normal distribution function. Estimating the covariance matrix multiplies the argument of Phi by
    `sqrt(1 - alpha / 2)`.

    Examples
    --------
    >>> from bayesda import theory
    >>> theory.kolmogorov_error(2, [0, 0.5], covariance="estimated").round(3).tolist()
    [0.159, 0.219]
    """
    gamma = _read_non_negative(gamma, "gamma")
    alpha = _read_non_negative(alpha, "alpha")
    if covariance not in ("known", "estimated"):
        raise ValueError(f"covariance must be 'known' or 'estimated'; got {covariance!r}.")
    if covariance == "estimated" and (alpha > 2).any():
        raise ValueError(
            f"With covariance='estimated', alpha must be at most 2; got {alpha.max():g}. Above 2, the pooled "
            "covariance matrix is singular."
        )
    effective_gamma = gamma / np.sqrt(1 + 2 * alpha / np.maximum(gamma, 1e-100) ** 2)
    return bayes_error(effective_gamma * np.sqrt(1 - alpha / 2) if covariance == "estimated" else effective_gamma)

"""PyMC transforms under which the posterior is nearly a standard normal, so that NUTS needs few steps."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from bayesda.distributions.symbolic import compute_log_diagonal, compute_log_gram_jacobian
from bayesda.utils.arrays import Array


class WhitenedCovariance(Transform):
    """Sigma = L L' with L = mode B, where `mode` is (..., p, p) and B is lower triangular.

    The free values are the entries of B, with the diagonal logged, in units of `sd` (...).
    """

    name = "whitened"  # no underscore: PyMC splits value names at one
    ndim_supp = 1

    def __init__(self, mode: Array, sd: Array) -> None:
        self.mode = mode
        self.sd = np.asarray(sd)[..., None]
        self.rows, self.columns = np.tril_indices(mode.shape[-1])
        self.diagonal = np.flatnonzero(self.rows == self.columns)

    def _build_factor(self, value: Any) -> Any:
        entries = value * self.sd
        entries = entries[..., self.diagonal].set(pt.exp(entries[..., self.diagonal]))
        factor = self.mode @ pt.zeros(self.mode.shape)[..., self.rows, self.columns].set(entries)
        return pt.specify_shape(factor, self.mode.shape)

    def backward(self, value: Any, *inputs: Any) -> Any:
        factor = self._build_factor(value)
        return factor @ factor.mT

    def forward(self, value: Any, *inputs: Any) -> Any:
        entries = (np.linalg.inv(self.mode) @ pt.linalg.cholesky(value))[..., self.rows, self.columns]
        return entries[..., self.diagonal].set(pt.log(entries[..., self.diagonal])) / self.sd

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        linear = np.log(self.mode[..., self.rows, self.rows] * self.sd).sum(axis=-1)
        return (
            (value * self.sd)[..., self.diagonal].sum(-1)
            + linear
            + compute_log_gram_jacobian(self._build_factor(value))
        )


class Whitened(Transform):
    """An affine transform: a vector is location + factor value, with `location` (..., p) and `factor` (..., p, p)."""

    name = "whitened"
    ndim_supp = 1

    def __init__(self, location: Array, factor: Array) -> None:
        self.location = location
        self.factor = factor

    def backward(self, value: Any, *inputs: Any) -> Any:
        return self.location + (self.factor * value[..., None, :]).sum(-1)

    def forward(self, value: Any, *inputs: Any) -> Any:
        return (np.linalg.inv(self.factor) * (pt.as_tensor(value) - self.location)[..., None, :]).sum(-1)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        return pt.zeros_like(value[..., 0]) + np.linalg.slogdet(self.factor).logabsdet


class ConditionallyWhitened(Transform):
    """A transform of mu ~ MvNormal(m, L L') with random parameters, whose posterior could otherwise be a funnel.

    Under the likelihood A (xbar - mu) is nearly standard normal, with `sample_means` xbar (K, p) and `whitener`
    A (K, p, p). With R R' = I + (A L)' A L, the value that is then standard normal given m and L has

        mu = m + L R'^-1 (R^-1 (A L)' A (xbar - m) + value)
    """

    name = "whitened"
    ndim_supp = 1

    def __init__(self, sample_means: Array, whitener: Array) -> None:
        self.sample_means = sample_means
        self.whitener = whitener

    def _compute_terms(self, inputs: tuple[Any, ...]) -> tuple[Any, Any, Any, Any]:
        """Return m, L, R and R^-1 (A L)' A (xbar - m)."""
        mean, covariance = inputs[-2:]
        factor = pt.specify_shape(pt.linalg.cholesky(covariance), self.whitener.shape)
        whitened = self.whitener @ factor
        root = pt.linalg.cholesky(np.eye(self.whitener.shape[-1]) + whitened.mT @ whitened)
        information_vector = pt.vecmat(pt.matvec(self.whitener, self.sample_means - mean), whitened)
        return mean, factor, root, pt.linalg.solve_triangular(root, information_vector, lower=True, b_ndim=1)

    def backward(self, value: Any, *inputs: Any) -> Any:
        mean, factor, root, center = self._compute_terms(inputs)
        return mean + pt.matvec(factor, pt.linalg.solve_triangular(root.mT, center + value, lower=False, b_ndim=1))

    def forward(self, value: Any, *inputs: Any) -> Any:
        mean, factor, root, center = self._compute_terms(inputs)
        return pt.vecmat(pt.linalg.solve_triangular(factor, value - mean, lower=True, b_ndim=1), root) - center

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        _, factor, root, _ = self._compute_terms(inputs)
        return (compute_log_diagonal(factor) - compute_log_diagonal(pt.specify_shape(root, self.whitener.shape))).sum(
            -1
        )

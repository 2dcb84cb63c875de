"""The observed variable `x` of a PyMC model: Gaussian or Student-t rows, with missing values marginalized."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesda.utils.arrays import Array


class RowCorrection(NamedTuple):
    """A term `logp(x, observed_mask, parameters)` of each row's log density, and its `parameters` (n, r)."""

    logp: Callable[[Any, Any, Any], Any]
    parameters: Any


def compute_masked_gaussian_logp(offsets: Any, factor: Any, observed_mask: Any) -> Any:
    """Return the Gaussian log density of the observed cells of `offsets` (..., q), given a covariance `factor`."""
    return _compute_gaussian_logp(*_compute_observed_terms(offsets, factor, observed_mask))


def observe_rows(
    values: Array, mean: Any, factor: Any, nu: Any, is_numeric: Array, correction: RowCorrection | None = None
) -> None:
    """Add `x` to the current model, over the dims (obs, feature).

    Parameters
    ----------
    values, mean, factor
        The rows (n, q), with NaN where missing; their means; and factors (q, q) or (n, q, q) of their scale matrices.
    nu
        None for Gaussian rows. Otherwise the columns in the mask `is_numeric` (q,) have heavy tails.
    correction
        A term that is added to the log density, and does not change the draws.
    """
    dims, is_missing = ("obs", "feature"), np.isnan(values)
    observed = pm.Data("values", np.where(is_missing, 0, values), dims=dims)
    if correction is None and not is_missing.any() and (nu is None or is_numeric.all()):
        scale_argument = {"chol": factor} if is_numeric.all() else {"cov": factor @ factor.mT}
        if nu is None:
            pm.MvNormal("x", mean, **scale_argument, observed=observed, dims=dims)
        else:
            pm.MvStudentT("x", nu, mu=mean, **scale_argument, observed=observed, dims=dims)
        return

    def dist(mean: Any, factor: Any, observed_mask: Any, df: Any, parameters: Any, size: Any) -> Any:
        noise = pm.Normal.dist(shape=mean.shape)
        if nu is not None:
            noise /= pm.Gamma.dist(df / 2, df / 2, shape=mean.shape[:-1])[..., None] ** (is_numeric / 2)
        return mean + pt.matvec(factor, noise)

    def logp(x: Any, mean: Any, factor: Any, observed_mask: Any, df: Any, parameters: Any) -> Any:
        term = 0 if correction is None else correction.logp(x, observed_mask, parameters)
        return compute_density_logp(x, mean, factor, observed_mask, df) + term

    def compute_density_logp(x: Any, mean: Any, factor: Any, observed_mask: Any, df: Any) -> Any:
        full_terms = _compute_observed_terms(x - mean, factor, observed_mask)
        if nu is None:
            return _compute_gaussian_logp(*full_terms)
        if is_numeric.all():
            return _compute_student_t_logp(*full_terms, df)
        numeric_terms = _compute_observed_terms(x - mean, factor, observed_mask * is_numeric)
        return (
            _compute_student_t_logp(*numeric_terms, df)
            + _compute_gaussian_logp(*full_terms)
            - _compute_gaussian_logp(*numeric_terms)
        )

    pm.CustomDist(
        "x",
        mean,
        factor,
        pm.Data("measured", 1.0 - is_missing, dims=dims),
        np.inf if nu is None else nu,
        np.zeros(1) if correction is None else correction.parameters,
        dist=dist,
        logp=logp,
        signature="(q),(q,q),(q),(),(r)->(q)",
        observed=observed,
        dims=dims,
    )


def _compute_observed_terms(offsets: Any, factor: Any, observed_mask: Any) -> tuple[Any, Any, Any]:
    """Return each row's squared distance, log|Sigma| and dimension.

    A missing value is replaced by an independent variable at its mean.
    """
    masked_factor = factor * observed_mask[..., None]
    chol = pt.linalg.cholesky(
        masked_factor @ masked_factor.mT + pt.eye(observed_mask.shape[-1]) * (1 - observed_mask[..., None])
    )
    whitened = pt.linalg.solve_triangular(chol, offsets * observed_mask, lower=True, b_ndim=1)
    log_det = 2 * pt.log(pt.diagonal(chol, axis1=-2, axis2=-1)).sum(-1)
    return (whitened**2).sum(-1), log_det, observed_mask.sum(-1)


def _compute_gaussian_logp(distance: Any, log_det: Any, p: Any) -> Any:
    return -(distance + log_det + p * np.log(2 * np.pi)) / 2


def _compute_student_t_logp(distance: Any, log_det: Any, p: Any, nu: Any) -> Any:
    log_constant = pt.gammaln((nu + p) / 2) - pt.gammaln(nu / 2) - (log_det + p * pt.log(nu * np.pi)) / 2
    return log_constant - (nu + p) / 2 * pt.log1p(distance / nu)

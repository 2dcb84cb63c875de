"""The LKJ prior on the correlations, with separate scales."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bayesda.distributions.covariance_potential import Basis, CovariancePotential
from bayesda.distributions.gaussian import GaussianDraws, compute_psd_factor
from bayesda.distributions.wishart import draw_wishart_factors
from bayesda.empirical_bayes.lkj_hyperparameters import estimate_eta
from bayesda.empirical_bayes.low_variance_directions import compute_null_space_covariance
from bayesda.empirical_bayes.pooling import Pooling
from bayesda.empirical_bayes.principal_axes import compute_max_eta, compute_variance_inflation, estimate_basis
from bayesda.empirical_bayes.recentering import compute_recentering_tilt
from bayesda.priors.base import (
    CholeskyDistribution,
    CollapsedStatistics,
    CovariancePrior,
    Units,
    validate_fraction,
    validate_positive,
)
from bayesda.priors.scales import LogNormal, LogNormalScales, Scales, is_scale_prior, resolve_scales
from bayesda.statistics.collinearity import describe_singularity
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.utils.arrays import Array


@dataclass(frozen=True)
class LKJ:
    """Separate priors on the correlations and the standard deviations, for the `covariance_prior` argument.

    The correlation matrix has the distribution of Lewandowski, Kurowicka and Joe (LKJ), which shrinks the correlations
    toward zero. This prior needs sampling, and is the default for up to 80 features.

    Parameters
    ----------
    eta : float, optional
        The amount of shrinkage. A value of 1 is uniform over all correlation matrices, and larger values shrink the
        correlations more. By default, it is estimated from the data.
    sd : LogNormal or PyMC distribution, default LogNormal()
        The prior on the standard deviations. A PyMC distribution, such as `pm.HalfNormal.dist(5)`, must be on the
        positive numbers, and be scalar or have one entry per column. The model is then sampled by the slower No-U-Turn
        Sampler.
    ridge : float, default 0.01
        The fraction of the variance that is added to a singular scatter matrix, to keep the likelihood bounded. It is
        added only in the directions in which the rows do not vary. With `StudentT` it is added in every direction,
        because tied values can also make that likelihood unbounded.
    recenter : bool, optional
        Whether to correct the tendency of the LKJ prior to underestimate the variances of strongly correlated features.
        The default is True if `eta` is estimated, and otherwise False. See Notes.
    pooling : float, optional
        For QDA, the weight from 0 to 1 that each class's covariance gives to the rows of the other classes, after they
        are rescaled to its overall variance. By default, it is estimated if `eta` is, and is otherwise 0.

    Attributes
    ----------
    eta, sd, ridge, recenter, pooling
        The values that were passed to the constructor.

    Notes
    -----
    A covariance matrix is `diag(sd) R diag(sd)`, where the correlation matrix R has a prior density proportional to
    `det(R)^(eta - 1)`.

    With `recenter`, that decomposition applies in a basis in which each leading principal component replaces one
    feature, unless `sd` is specified in the units of `X`. The density is also multiplied by a power of each standard
    deviation, which cancels the remaining bias.

    References
    ----------
    Lewandowski, Kurowicka and Joe (2009). Generating random correlation matrices based on vines and extended
    onion method. Journal of Multivariate Analysis 100, 1989-2001.

    Examples
    --------
    >>> from bayesda import LKJ, BayesianLDA
    >>> BayesianLDA(LKJ(eta=10)).get_params()["covariance_prior__eta"]
    10
    """

    eta: float | None = None
    sd: Any = LogNormal()
    ridge: float = 0.01
    recenter: bool | None = None
    pooling: float | None = None

    def __post_init__(self) -> None:
        validate_positive(self, "eta", optional=True)
        validate_positive(self, "ridge", allow_zero=True)
        validate_fraction(self, "pooling")
        if not isinstance(self.recenter, bool | np.bool_ | None):
            raise ValueError(f"LKJ prior: recenter must be True or False; got {self.recenter!r}.")
        if not is_scale_prior(self.sd):
            raise ValueError(
                f"LKJ prior: sd must be a bayesda.LogNormal or a PyMC distribution such as pm.HalfNormal.dist(5); "
                f"got {self.sd!r}."
            )


def _standardize_in_basis(standardized: StandardizedStatistics, basis: Basis) -> tuple[StandardizedStatistics, Array]:
    """Return the statistics with their scatter in `basis` and in units of its pooled sd, and that sd (p,)."""
    in_basis = replace(standardized, scatter=basis.inverse.transform_matrices(standardized.scatter))
    sd = np.sqrt(in_basis.compute_group_variances(shared=True)[0])
    return replace(in_basis, scatter=in_basis.scatter / np.outer(sd, sd)), sd


@dataclass(frozen=True, kw_only=True)
class LKJPrior(CovariancePrior):
    """p(sd, R) is proportional to p(sd) |R|^(eta - 1) exp(-tr(ridge_g Sigma^-1) / 2) prod_j sd_j^tilt_gj.

    Sigma = T diag(sd) R diag(sd) T', where T is `basis`.
    `ridge` (G, p, p) is `ridge_fraction` times a covariance that covers the null space of the scatter. For `tilt`
    (G, p), see `empirical_bayes/recentering.py`. With `pooling`, the density has the further factor
    |Sigma|^(-pooling.df_g / 2) exp(-tr(pooling.scatter_g Sigma^-1) / 2).
    """

    conjugate = False

    eta: float
    is_eta_estimated: bool
    scales: Scales
    ridge_fraction: float
    ridge: Array
    tilt: Array
    basis: Basis
    pooling: Pooling | None = None

    @classmethod
    def resolve(cls, user_prior: LKJ, standardized: StandardizedStatistics, units: Units, *, shared: bool) -> Self:
        if not user_prior.ridge and (cause := describe_singularity(standardized, shared, units.labels, units.features)):
            raise ValueError(f"The posterior under LKJ(ridge=0) is undefined because {cause}. Use a positive ridge.")
        groups = zip(
            standardized.get_group_scatter(shared),
            standardized.get_group_df(shared),
            standardized.compute_group_variances(shared),
            strict=True,
        )
        null_space_covariances = np.stack(
            [compute_null_space_covariance(scatter, df, variances) for scatter, df, variances in groups]
        )
        ridge = user_prior.ridge * null_space_covariances
        pooling = None
        if not shared and (user_prior.eta is None if user_prior.pooling is None else user_prior.pooling):
            pooling = Pooling.estimate(standardized, user_prior.pooling)
        is_recentered = user_prior.eta is None if user_prior.recenter is None else user_prior.recenter
        basis = Basis.identity(standardized.n_features)
        if is_recentered and isinstance(user_prior.sd, LogNormal) and user_prior.sd.median is None:
            basis = estimate_basis(standardized)
        pooled = pooling.add_to_statistics(standardized) if pooling else standardized
        in_basis, basis_sd = _standardize_in_basis(standardized, basis)
        pooled_in_basis = _standardize_in_basis(pooled, basis)[0] if pooling else in_basis
        eta = user_prior.eta or estimate_eta(in_basis, pooled_in_basis, shared=shared)
        if user_prior.eta is None and not basis.is_identity:
            eta = min(eta, compute_max_eta(basis))
        tilt = np.zeros(ridge.shape[:2])
        if is_recentered:
            scatters = basis.inverse.transform_matrices(pooled.get_group_scatter(shared) + ridge)
            inflation = compute_variance_inflation(basis, standardized.pooled_df)
            tilt[:] = [
                compute_recentering_tilt(scatter, df, standardized.n_features + 2 * eta - 1, inflation)
                for scatter, df in zip(scatters, pooled.get_group_df(shared), strict=True)
            ]
        scales = resolve_scales(user_prior.sd, in_basis, units, pooling.weight if pooling else 0, shared=shared)
        if not basis.is_identity and isinstance(scales, LogNormalScales):
            scales = replace(scales, log_median=np.log(basis_sd))
        return cls(
            eta=eta,
            is_eta_estimated=user_prior.eta is None,
            scales=scales,
            ridge_fraction=user_prior.ridge,
            ridge=ridge,
            tilt=tilt,
            pooling=pooling,
            basis=basis,
        )

    def regularize_for_missing_values(self, complete: StandardizedStatistics, expected: StandardizedStatistics) -> Self:
        shared = len(self.ridge) == 1
        groups = zip(
            complete.get_group_scatter(shared),
            complete.get_group_df(shared),
            expected.compute_group_variances(shared),
            strict=True,
        )
        return replace(
            self, ridge=self.ridge_fraction * np.stack([compute_null_space_covariance(*group) for group in groups])
        )

    def regularize_for_student_t(self, weighted: StandardizedStatistics) -> Self:
        shared = len(self.ridge) == 1
        covariance = weighted.get_group_scatter(shared) / np.maximum(weighted.get_group_df(shared), 1)[:, None, None]
        return replace(self, ridge=self.ridge + self.ridge_fraction * covariance)

    @staticmethod
    def needs_nuts(user_prior: LKJ) -> bool:
        return not isinstance(user_prior.sd, LogNormal)

    @property
    def is_estimated(self) -> bool:
        return self.is_eta_estimated or self.scales.is_estimated or bool(self._scatter.any() or self.tilt.any())

    def get_pooling(self) -> tuple[float, Array]:
        return (self.pooling.weight, self.pooling.sizes) if self.pooling else super().get_pooling()

    @property
    def _scatter(self) -> Array:
        """The scatter (G, p, p) that the ridge and the borrowed rows add to that of the data."""
        return self.ridge + (self.pooling.scatter if self.pooling else 0)

    @property
    def borrowed_row_counts(self) -> Array:
        return self.pooling.df if self.pooling else np.zeros(len(self.ridge))

    @property
    def _wishart_df(self) -> float:
        """nu = p + 2 eta - 1: the correlations of a Wishart matrix with nu degrees of freedom are LKJ(eta)."""
        return self.ridge.shape[-1] + 2 * self.eta - 1

    def build_potential(self, statistics: CollapsedStatistics) -> CovariancePotential:
        """Build the posterior potential of the covariances.

        Against the invariant measure, the prior is |Sigma|^(nu/2) prod_j Sigma_jj^(-nu/2) p(log Sigma_jj).
        """
        log_normal = self.scales.to_log_normal()
        return CovariancePotential(
            det_power=statistics.n_obs + self.borrowed_row_counts - self._wishart_df,
            scatter=statistics.scatter + self._scatter,
            n_obs=statistics.n_obs + self.borrowed_row_counts,
            variance_power=self._wishart_df,
            tilt=self.tilt,
            log_variance_mean=2 * log_normal.log_median,
            log_variance_precision=1 / (2 * log_normal.sigma) ** 2,
            basis=self.basis,
        )

    def compute_log_density(self, draws: GaussianDraws) -> Array:
        """Return the log density (S,) of the standard deviations and correlations, not of the entries of Sigma."""
        sd = np.linalg.norm(self.basis.inverse.matrix @ draws.factor, axis=-1)
        log_det_correlation = draws.log_det.sum(axis=0) - 2 * np.log(sd).sum(axis=(1, 2))
        row_terms = draws.compute_precision_trace(self._scatter).sum(axis=0) + self.borrowed_row_counts @ draws.log_det
        scale_terms = self.scales.compute_log_density(sd) + self.tilt * np.log(sd)
        return (self.eta - 1) * log_det_correlation + scale_terms.sum(axis=(1, 2)) - row_terms / 2

    def draw(self, n_draws: int, rng: np.random.Generator) -> Array:
        """Draw covariance factors without the ridge, tilt and pooling, which come from the data."""
        n_groups, p, _ = self.ridge.shape
        wishart = draw_wishart_factors(np.full(n_groups, self._wishart_df), p, n_draws, rng)
        sd = self.scales.draw(n_draws, n_groups, rng)
        return self.basis.transform_factors(wishart * (sd / np.linalg.norm(wishart, axis=-1))[..., None])

    def to_pymc(self) -> CholeskyDistribution:
        """Return a batched `pm.LKJCholeskyCov` that is valid at p = 1. Only `logp` has the terms from the data."""
        import pymc as pm
        import pytensor.tensor as pt

        from bayesda.distributions.symbolic import (
            compute_half_squared_norm,
            compute_log_diagonal,
            compute_log_gram_jacobian,
        )

        n_groups, p, _ = self.ridge.shape
        self.scales.validate_usable()

        def dist(size: Any) -> Any:
            correlation_factor = pm.LKJCorr.dist(n=p, eta=self.eta, size=n_groups) if p > 1 else 1
            return self.basis.matrix @ (self.scales.pymc_dist(n_groups)[..., None] * correlation_factor)

        def compute_lkj_logp(chol: Any) -> Any:
            sd = pt.sqrt(pt.sqr(chol).sum(-1))
            # Row j of L becomes its length sd_j and j - 1 free entries of the correlations' factor.
            log_jacobian = compute_log_diagonal(chol) - np.arange(1, p + 1) * pt.log(sd)
            log_density = (self.scales.pymc_logp(sd) + log_jacobian + self.tilt * pt.log(sd)).sum(-1)
            return log_density + (pm.logp(pm.LKJCorr.dist(n=p, eta=self.eta), chol / sd[..., None]) if p > 1 else 0)

        def logp(chol: Any) -> Any:
            chol = pt.specify_shape(chol, self.ridge.shape)
            if not self.basis.is_identity:
                factor = self.basis.inverse.matrix @ chol
                basis_chol = pt.specify_shape(pt.linalg.cholesky(factor @ factor.mT), self.ridge.shape)
                log_jacobian = compute_log_gram_jacobian(chol) - compute_log_gram_jacobian(basis_chol)
                log_density = compute_lkj_logp(basis_chol) + log_jacobian
            else:
                log_density = compute_lkj_logp(chol)
            if self._scatter.any():
                log_density -= compute_half_squared_norm(chol, compute_psd_factor(self._scatter))
                log_density -= self.borrowed_row_counts * compute_log_diagonal(chol).sum(-1)
            return log_density

        return CholeskyDistribution(dist, logp)

    def to_user_units(self, units: Units) -> LKJ:
        sd = self.scales.to_user_units(units)
        if has_axes := not self.basis.is_identity:  # the medians are not those of features
            sd = replace(sd, median=None)
        return LKJ(self.eta, sd, self.ridge_fraction, has_axes or bool(self.tilt.any()), self.get_pooling()[0] or None)

    def describe(self) -> str:
        pooling_text = f", pooling={self.pooling.weight:.2g}" if self.pooling else ""
        settings = f"eta={self.eta:.3g}, ridge={self.ridge_fraction:g}{pooling_text}"
        return (
            f"covariance: LKJ({settings}) for the correlations, which a larger eta shrinks more, and "
            f"{self.scales.describe()} for the standard deviations"
        )

"""The conjugate prior on the covariances."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bayesda.distributions.covariance_potential import CovariancePotential
from bayesda.distributions.gaussian import GaussianDraws
from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart
from bayesda.distributions.wishart import compute_inverse_wishart_log_density, draw_inverse_wishart_factors
from bayesda.empirical_bayes.held_out_pooling import estimate_pooling
from bayesda.empirical_bayes.held_out_variance import compute_discriminant_scatter, estimate_inflation
from bayesda.empirical_bayes.shrinkage import estimate_group_shrinkage
from bayesda.priors.base import (
    CholeskyDistribution,
    CollapsedStatistics,
    CovariancePrior,
    Units,
    validate_fraction,
    validate_positive,
)
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.tables.classes import align_by_name
from bayesda.utils.arrays import Array


@dataclass(frozen=True)
class InverseWishart:
    """An inverse Wishart prior on the covariance matrices, for the `covariance_prior` argument.

    It shrinks each covariance matrix toward a diagonal matrix. The posterior has a closed form, so a fit needs no
    sampling, and accepts more features than rows.

    Parameters
    ----------
    shrinkage : float or mapping by label, optional
        The weight of the prior, expressed as a number of rows. For QDA, a mapping gives each class its own value. By
        default, it is estimated from the data, for QDA separately for each class.
    sd : float, sequence or mapping by column, optional
        The standard deviations toward which the prior shrinks, in the units of `X`. The default is the pooled
        within-class standard deviations.
    pooling : float, optional
        For QDA, the weight from 0 to 1 that each class's covariance gives to the rows of the other classes. A value of
        1 gives LDA. By default, it is estimated if `shrinkage` is, and is otherwise 0.
    inflation : float, optional
        A factor of at least 1 that multiplies the variance along the differences between the class means. It divides
        the log odds of LDA, and so makes the probabilities less extreme. By default, it is estimated if `shrinkage` is,
        and is otherwise 1.

    Attributes
    ----------
    shrinkage, sd, pooling, inflation
        The values that were passed to the constructor.

    Notes
    -----
    For p features, the prior on a covariance matrix Sigma, whose mean is `diag(sd^2)`, is::

        Sigma ~ InverseWishart(shrinkage + p + 1, shrinkage * diag(sd^2))

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, InverseWishart
    >>> model = BayesianLDA(InverseWishart()).fit(*load_iris(return_X_y=True))
    >>> round(model.prior_["covariance_prior"].shrinkage)
    4
    """

    shrinkage: Any = None
    sd: Any = None
    pooling: float | None = None
    inflation: float | None = None

    def __post_init__(self) -> None:
        validate_fraction(self, "pooling")
        validate_positive(self, "inflation", optional=True)
        if (self.inflation or 1) < 1:
            raise ValueError(f"InverseWishart prior: inflation must be at least 1; got {self.inflation!r}.")
        if isinstance(self.shrinkage, Mapping):
            for value in self.shrinkage.values():
                InverseWishart(value)
        else:
            validate_positive(self, "shrinkage", optional=True)


@dataclass(frozen=True, kw_only=True)
class InverseWishartPrior(CovariancePrior):
    """Sigma_g ~ InverseWishart(shrinkage_g + p + 1, shrinkage_g diag(variances)), shaped (G,) and (q,).

    `pooling` and `inflation` add `borrowed_scatter` (G, q, q) to the scale, and `borrowed_df` (G,) to the df.
    """

    conjugate = True

    shrinkage: Array
    variances: Array
    is_from_data: bool
    pooling: float = 0.0
    inflation: float = 1.0
    borrowed_scatter: Array | float = 0.0
    borrowed_df: Array | float = 0.0

    @classmethod
    def resolve(
        cls, user_prior: InverseWishart, standardized: StandardizedStatistics, units: Units, *, shared: bool
    ) -> Self:
        """Resolve `shrinkage` and `sd`. The other fields depend on the prior on the means: see `borrow_scatter`."""
        sd = units.read_sd(user_prior.sd, "sd")
        df = standardized.get_group_df(shared)
        if isinstance(user_prior.shrinkage, Mapping):
            if shared:
                raise ValueError("InverseWishart prior: LDA has one covariance, so shrinkage must be one number.")
            shrinkage = align_by_name(user_prior.shrinkage, units.labels, "The prior's shrinkage")
        elif user_prior.shrinkage is not None:
            shrinkage = np.full(len(df), float(user_prior.shrinkage))
        else:
            return cls.estimate(standardized, None if user_prior.sd is None else sd, shared=shared)
        return cls(shrinkage=shrinkage, variances=sd**2, is_from_data=user_prior.sd is None)

    @classmethod
    def estimate(cls, standardized: StandardizedStatistics, user_sd: Array | None = None, *, shared: bool) -> Self:
        """Return the prior with estimated shrinkage, centered on `user_sd` (q,) or, by default, the pooled sd."""
        sd = np.ones(standardized.n_axes) if user_sd is None else user_sd
        shrinkage = estimate_group_shrinkage(standardized, user_sd, shared=shared)
        return cls(shrinkage=shrinkage, variances=sd**2, is_from_data=True)

    def borrow_scatter(
        self,
        user_prior: InverseWishart,
        standardized: StandardizedStatistics,
        collapsed: CollapsedStatistics,
        axis_shifts: Array,
    ) -> Self:
        """Apply `pooling` and `inflation`. Each is estimated if neither it nor `shrinkage` is specified.

        `collapsed` is the result of the prior on the means. For `axis_shifts` (K, q), see `estimate_inflation`.
        """
        prior, pooling, inflation = self, user_prior.pooling, user_prior.inflation
        shared, is_present = len(self.shrinkage) == 1, standardized.counts > 0
        if user_prior.shrinkage is None and standardized.pooled_df >= 1 and standardized.n_features:
            sd = np.sqrt(self.variances)
            scaled = replace(
                standardized, means=standardized.means / sd, scatter=standardized.scatter / np.outer(sd, sd)
            )
            user_sd = None if user_prior.sd is None else sd
            shrinkage = (self.shrinkage if shared else estimate_group_shrinkage(standardized, user_sd, shared=True))[0]
            if pooling is None and not shared:
                pooling = estimate_pooling(scaled, self.shrinkage, shrinkage)
                prior = replace(prior, shrinkage=(1 - pooling) * self.shrinkage + pooling * shrinkage)
            inflation = inflation or estimate_inflation(
                scaled, shrinkage, collapsed.location / sd, collapsed.kappa, axis_shifts / sd
            )
        if pooling and not shared:
            prior = replace(
                prior,
                is_from_data=True,
                pooling=pooling,
                borrowed_scatter=pooling * (collapsed.scatter.sum(axis=0) - collapsed.scatter),
                borrowed_df=pooling * (collapsed.n_obs.sum() - collapsed.n_obs),
            )
        if inflation and inflation > 1:
            scatter = compute_discriminant_scatter(collapsed.location[is_present], prior._scale + collapsed.scatter)
            borrowed_scatter = prior.borrowed_scatter + (inflation - 1) * scatter
            prior = replace(prior, is_from_data=True, inflation=inflation, borrowed_scatter=borrowed_scatter)
        return prior

    @property
    def borrowed_row_counts(self) -> Array | float:
        return self.borrowed_df

    def get_pooling(self) -> tuple[float, Array]:
        return self.pooling, np.ones(len(self.shrinkage))

    @staticmethod
    def get_user_sd(user_prior: InverseWishart) -> Any:
        return user_prior.sd

    @property
    def is_estimated(self) -> bool:
        return self.is_from_data

    @property
    def _df(self) -> Array:
        return self.shrinkage + self.borrowed_df + len(self.variances) + 1

    @property
    def _scale(self) -> Array:
        return self.shrinkage[:, None, None] * np.diag(self.variances) + self.borrowed_scatter

    def compute_conjugate_posterior(self, statistics: CollapsedStatistics) -> NormalInverseWishart:
        return NormalInverseWishart.from_scatter(
            statistics.scatter + self.borrowed_scatter,
            location=statistics.location,
            kappa=statistics.kappa,
            target=np.tile(self.variances, (len(self.shrinkage), 1)),
            n_obs=statistics.n_obs + self.borrowed_df,
            n_features=statistics.n_features,
        ).replace_shrinkage(self.shrinkage)

    def build_potential(self, statistics: CollapsedStatistics) -> CovariancePotential:
        return CovariancePotential(
            det_power=statistics.n_obs + self._df,
            scatter=statistics.scatter + self._scale,
            n_obs=statistics.n_obs,
            variance_power=0.0,
            tilt=np.zeros(statistics.scatter.shape[:2]),
            log_variance_mean=np.zeros(len(self.variances)),
            log_variance_precision=0.0,
        )

    def compute_log_density(self, draws: GaussianDraws) -> Array:
        return compute_inverse_wishart_log_density(draws, self._scale, self._df)

    def draw(self, n_draws: int, rng: np.random.Generator) -> Array:
        return draw_inverse_wishart_factors(np.linalg.cholesky(self._scale), self._df, n_draws, rng)

    def to_pymc(self) -> CholeskyDistribution:
        """Return a custom distribution, since PyMC has no inverse Wishart. The density omits its constant."""
        import pymc as pm
        import pytensor.tensor as pt

        from bayesda.distributions.symbolic import compute_half_squared_norm, compute_log_diagonal

        n_groups, p, _ = shape = self._scale.shape
        scale_factor = np.linalg.cholesky(self._scale)

        def dist(size: Any) -> Any:
            # Bartlett's construction, with the degrees of freedom increasing so that the inverse is a Cholesky factor.
            diagonal = pt.sqrt(pm.ChiSquared.dist(self._df[:, None] - np.arange(p)[::-1], shape=(n_groups, p)))
            bartlett = pm.Normal.dist(shape=shape) * np.tri(p, k=-1) + diagonal[..., None] * np.eye(p)
            return scale_factor @ pt.linalg.solve_triangular(bartlett, np.eye(p), lower=True, b_ndim=2)

        def logp(chol: Any) -> Any:
            chol = pt.specify_shape(chol, shape)
            # |Sigma|^(-(df + p + 1) / 2), times the Jacobian prod_j L_jj^(p + 1 - j).
            powers = self._df[:, None] + np.arange(1, p + 1)
            return -(powers * compute_log_diagonal(chol)).sum(-1) - compute_half_squared_norm(chol, scale_factor)

        return CholeskyDistribution(dist, logp)

    def to_user_units(self, units: Units) -> InverseWishart:
        shrinkage = float(self.shrinkage[0]) if len(self.shrinkage) == 1 else units.index_by_class(self.shrinkage)
        sd = units.sd_to_user_units(np.sqrt(self.variances))
        return InverseWishart(shrinkage, sd, self.pooling or None, self.inflation)

    def describe(self) -> str:
        shrinkage_range = np.unique([self.shrinkage.min(), self.shrinkage.max()])
        pooling_text = f", pooling={self.pooling:.2g}" if self.pooling else ""
        weights = " to ".join(f"{weight:.3g}" for weight in shrinkage_range)
        inflation_text = f", inflation={self.inflation:.3g}" if self.inflation > 1 else ""
        return (
            f"covariance: InverseWishart(shrinkage={weights}{pooling_text}{inflation_text}), which shrinks the "
            "covariance toward a diagonal matrix; shrinkage is the weight of the prior in rows"
        )


def compute_log_variance_correction(distribution: NormalInverseWishart, standardized: StandardizedStatistics) -> Array:
    """Return the variance (G,) to add to each log variance if the prior's sd is the pooled sd of the same rows.

    The conjugate posterior treats that sd as known, and so uses the data twice. Its log square has variance 2 / df,
    which enters in proportion to the prior's weight in the posterior. The correction is zero in a projected space,
    whose draws have no per-feature variances.
    """
    prior_weight = distribution.shrinkage / (distribution.shrinkage + distribution.n_obs)
    return 2 / max(standardized.pooled_df, 2) * prior_weight * (standardized.n_null_dims == 0)

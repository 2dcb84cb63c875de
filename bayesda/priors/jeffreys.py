"""Jeffreys' improper prior."""

from dataclasses import dataclass
from typing import NoReturn, Self

import numpy as np

from bayesda.distributions.gaussian import GaussianDraws
from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart
from bayesda.priors.base import CollapsedStatistics, CovariancePrior, Units
from bayesda.statistics.collinearity import describe_singularity
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.utils.arrays import Array

_PROPER_PRIOR_ADVICE = "Use covariance_prior=InverseWishart() or LKJ(), which are proper."


@dataclass(frozen=True)
class Jeffreys:
    """Jeffreys' noninformative prior on the covariances and the means, for the `covariance_prior` argument.

    It shrinks nothing, so its estimates are closest to those of classical discriminant analysis. The posterior has a
    closed form, and the predictive distribution of each class is the multivariate Student t of Geisser (1964). The
    prior is improper, so `fit` raises ValueError if a sample covariance matrix is singular, as it is with more features
    than rows.

    Notes
    -----
    For p features, the prior density of a covariance matrix Sigma is proportional to `det(Sigma)^(-(p + 1) / 2)`. The
    prior on the class means is flat.

    References
    ----------
    Geisser (1964). Posterior odds for multivariate normal classifications. Journal of the Royal Statistical
    Society B 26, 69-76.

    Examples
    --------
    >>> from bayesda import BayesianLDA, Jeffreys
    >>> BayesianLDA(Jeffreys()).fit([[1], [3], [10], [14]], [0, 0, 1, 1]).means_.round(6).tolist()
    [[2.0], [12.0]]
    """


@dataclass(frozen=True)
class JeffreysPrior(CovariancePrior):
    """p(mu, Sigma) is proportional to |Sigma|^(-(p+1)/2)."""

    conjugate = True
    flat_means = True

    @classmethod
    def resolve(cls, user_prior: Jeffreys, standardized: StandardizedStatistics, units: Units, *, shared: bool) -> Self:
        message_prefix = "The posterior under Jeffreys' improper prior is undefined"
        if cause := describe_singularity(standardized, shared, units.labels, units.features):
            raise ValueError(f"{message_prefix} because {cause}. {_PROPER_PRIOR_ADVICE}")
        if not standardized.counts.all():
            raise ValueError(f"{message_prefix} for a class with no rows. {_PROPER_PRIOR_ADVICE}")
        return cls()

    @property
    def is_estimated(self) -> bool:
        return False

    def compute_conjugate_posterior(self, statistics: CollapsedStatistics) -> NormalInverseWishart:
        """Return Sigma ~ InverseWishart(n_obs, scatter), without the p + 1 degrees of freedom of a proper prior."""
        return NormalInverseWishart.from_scatter(
            statistics.scatter,
            location=statistics.location,
            kappa=statistics.kappa,
            target=np.ones(statistics.scatter.shape[:2]),
            n_obs=statistics.n_obs - statistics.n_features - 1,
            n_features=statistics.n_features,
        )

    def build_potential(self, statistics: CollapsedStatistics) -> NoReturn:
        raise ValueError(f"Jeffreys' prior is improper, so it is not sampled. {_PROPER_PRIOR_ADVICE}")

    def compute_log_density(self, draws: GaussianDraws) -> Array:
        return -(draws.factor.shape[-1] + 1) * draws.log_det.sum(axis=0) / 2

    def draw(self, n_draws: int, rng: np.random.Generator) -> None:
        return None

    def to_pymc(self) -> NoReturn:
        raise ValueError(f"Jeffreys' prior is improper, so it has no PyMC model. {_PROPER_PRIOR_ADVICE}")

    def to_user_units(self, units: Units) -> Jeffreys:
        return Jeffreys()

    def describe(self) -> str:
        return "covariance and class means: Jeffreys' noninformative prior"

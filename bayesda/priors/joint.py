"""The joint prior on the means and covariances, and the registry of covariance priors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesda.distributions.gaussian import GaussianDraws
from bayesda.empirical_bayes.sparse_shifts import estimate_sparse_shifts
from bayesda.priors.base import CovariancePrior, Units
from bayesda.priors.horseshoe import Horseshoe, HorseshoePrior
from bayesda.priors.inverse_wishart import InverseWishart, InverseWishartPrior
from bayesda.priors.jeffreys import Jeffreys, JeffreysPrior
from bayesda.priors.lkj import LKJ, LKJPrior
from bayesda.priors.means import MeansPrior, NormalMeans, NormalMeansPrior
from bayesda.priors.student_t import DegreesOfFreedomPrior, StudentT
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.utils.arrays import Array

COVARIANCE_PRIORS: dict[type, type[CovariancePrior]] = {
    LKJ: LKJPrior,
    InverseWishart: InverseWishartPrior,
    Jeffreys: JeffreysPrior,
}


def get_prior_class(user_prior: Any) -> type[CovariancePrior]:
    """Return the `CovariancePrior` subclass that resolves `user_prior`."""
    return next(
        prior_class
        for specification_class, prior_class in COVARIANCE_PRIORS.items()
        if isinstance(user_prior, specification_class)
    )


@dataclass(frozen=True)
class JointPrior:
    """p(Sigma) p(mu | Sigma) and, for Student-t classes, the prior on their degrees of freedom."""

    covariance: CovariancePrior
    means: MeansPrior
    degrees_of_freedom: DegreesOfFreedomPrior | None = None

    @classmethod
    def resolve(
        cls,
        covariance: Any,
        means: Horseshoe | NormalMeans | None,
        standardized: StandardizedStatistics,
        units: Units,
        *,
        shared: bool,
    ) -> JointPrior:
        """Convert the user's priors to the working space, and estimate their unspecified hyperparameters."""
        resolved = get_prior_class(covariance).resolve(covariance, standardized, units, shared=shared)
        if resolved.flat_means:
            return cls(resolved, NormalMeansPrior.make_flat(standardized.n_axes))
        means_prior: MeansPrior
        shifts = estimate_sparse_shifts(standardized, units.space) if means is None else None
        if shifts is not None:
            means_prior = NormalMeansPrior.from_sparse_shifts(shifts, units.space)
        elif isinstance(means, Horseshoe):
            means_prior = HorseshoePrior.resolve(means, standardized)
        else:
            means_prior = NormalMeansPrior.resolve(means or NormalMeans(), standardized, units)
        if isinstance(resolved, InverseWishartPrior):
            axis_shifts = np.zeros_like(standardized.means) if shifts is None else shifts.axis_shifts
            collapsed = means_prior.collapse(standardized, shared=shared)
            resolved = resolved.borrow_scatter(covariance, standardized, collapsed, axis_shifts)
        return cls(resolved, means_prior)

    @property
    def is_estimated(self) -> bool:
        """Whether any hyperparameter was estimated from the data."""
        return self.covariance.is_estimated or self.means.is_estimated

    def compute_log_density(self, draws: GaussianDraws, hyperparameters: dict[str, Array]) -> dict[str, Array]:
        """Return log prior densities (S,) by variable name."""
        return self.means.compute_log_density(draws, hyperparameters) | {
            "Sigma": self.covariance.compute_log_density(draws)
        }

    def draw(self, n_draws: int, n_classes: int, rng: np.random.Generator) -> GaussianDraws | None:
        """Draw means and covariances from the prior, or return None if it is improper."""
        factor = self.covariance.draw(n_draws, rng)
        return None if factor is None else self.means.draw(factor, n_classes, rng)

    def to_user_units(self, units: Units) -> dict[str, Any]:
        """Return the estimator arguments that reproduce this prior."""
        means = {} if self.covariance.flat_means else {"mean_prior": self.means.to_user_units(units)}
        likelihood = (
            {} if self.degrees_of_freedom is None else {"likelihood": StudentT(self.degrees_of_freedom.fixed_nu)}
        )
        return {"covariance_prior": self.covariance.to_user_units(units), **means, **likelihood}

    def describe(self) -> list[str]:
        """Return the description lines for `summary`."""
        components = (self.degrees_of_freedom, self.covariance, None if self.covariance.flat_means else self.means)
        return [component.describe() for component in components if component is not None]

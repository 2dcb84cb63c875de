"""The interface of a posterior that a solver or sampler returns, in the working space."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesda.distributions.gaussian import GaussianDraws
from bayesda.posterior.monte_carlo import MonteCarlo
from bayesda.priors.base import Units
from bayesda.priors.joint import JointPrior
from bayesda.priors.means import LabeledDraws
from bayesda.samplers.diagnostics import SamplerRun
from bayesda.statistics.feature_space import FeatureSpace
from bayesda.utils.arrays import Array

MAX_DRAW_BYTES = 2**30
NOT_GAUSSIAN_MESSAGE = "This method requires class means and covariances, which a PyMCClassifier does not have."


class TooManyDrawsError(ValueError):
    """The draws of the covariances would not fit in memory."""


class CacheFreePickling:
    """A mixin that pickles only the fields of a dataclass. Cached draws are large, and can be recomputed."""

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False, kw_only=True)
class BasePosterior(CacheFreePickling, ABC):
    """A posterior of the class means and covariances of the numeric features, before any correction.

    Attributes
    ----------
    prior
        None for an average of several models, and for a user-defined model.
    run
        The statistics and diagnostics of the sampler. None for a closed form.
    nu
        (S, 1) or (S, K): draws of the degrees of freedom of Student-t classes. None for Gaussian classes.
    draws
        `monte_carlo.n_draws` draws, ordered by chain. A subclass defines it as a field or as a cached property.
    """

    monte_carlo: MonteCarlo
    prior: JointPrior | None = None
    run: SamplerRun | None = None
    nu: Array | None = None

    if TYPE_CHECKING:

        @property
        def draws(self) -> GaussianDraws: ...

    @property
    @abstractmethod
    def shared(self) -> bool:
        """Whether the classes share one covariance, so that G is 1."""

    @property
    def n_null_dims(self) -> int:
        """p - q: the number of directions of wide data that have no axis."""
        return 0

    @abstractmethod
    def mean_location(self) -> Array:
        """Return E[mu], (K, q)."""

    def mean_covariance(self) -> Array:
        """Return E[Sigma], (G, q, q)."""
        return self.draws.mean_covariance()

    def mean_precision(self) -> Array:
        """Return E[Sigma^-1], (G, q, q)."""
        return self.draws.mean_precision()

    def mean_log_det(self) -> Array:
        """Return E[log|Sigma|], (G,)."""
        return self.draws.mean_log_det()

    @abstractmethod
    def draw_feature_means(self, space: FeatureSpace, chain_length: int) -> Array:
        """Draw `chain_length` standardized means per chain, (S, K, p), without drawing Sigma."""

    def label_hyperparameters(self, draw_indices: Array | slice, units: Units) -> dict[str, LabeledDraws]:
        """Return the selected draws of the other free variables of the PyMC model, by name."""
        return {}

    def compute_log_prior(self, draw_indices: Array) -> dict[str, Array]:
        """Return the unnormalized log prior densities (S,) of the selected draws by variable, if they are known."""
        return {}

    def draw_prior(self, draw_indices: Array, rng: np.random.Generator) -> GaussianDraws | None:
        """Draw from the prior once per index. Return None if the prior is improper or unknown."""
        return None if self.prior is None else self.prior.draw(len(draw_indices), len(self.mean_location()), rng)

    def require_prior(self) -> JointPrior:
        """Return `prior`, or raise ValueError if it is None."""
        if self.prior is None:
            raise ValueError("This posterior was imported from a user-defined PyMC model, so its prior is unknown.")
        return self.prior


def validate_draw_memory(
    n_draws: int,
    n_groups: int,
    q: int,
    advice: str = (
        "Predictions are still available. For this result, refit with a smaller value of draws or with fewer features."
    ),
) -> None:
    """Raise TooManyDrawsError if `n_draws` draws of `n_groups` (q, q) matrices exceed `MAX_DRAW_BYTES`."""
    if (size := 8 * n_draws * n_groups * q * q) > MAX_DRAW_BYTES:
        raise TooManyDrawsError(
            f"{n_draws} posterior draws of {n_groups} covariance matrices of size {q} need {size / 2**30:.1f} GB of "
            f"memory, which exceeds the limit of {MAX_DRAW_BYTES / 2**30:.0f} GB. {advice}"
        )

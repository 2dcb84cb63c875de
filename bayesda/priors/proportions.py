"""The class probabilities pi: under a Dirichlet prior, fixed, or from a user-defined model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bayesda.priors.base import Units
from bayesda.tables.classes import Classes
from bayesda.utils.arrays import MIN_PROBABILITY, Array
from bayesda.utils.constants import MAX_DISPLAYED_ITEMS


@dataclass(frozen=True)
class Dirichlet:
    """A Dirichlet prior on the class probabilities, for the `proportion_prior` argument of an estimator.

    Parameters
    ----------
    concentration : float, sequence or mapping by label, default 1
        The prior number of rows in each class, which is added to its observed number. A sequence is in the order of
        `classes_`.

    Attributes
    ----------
    concentration : float, sequence or mapping
        The value that was passed to the constructor.

    Examples
    --------
    >>> from bayesda import BayesianLDA, Dirichlet, Jeffreys
    >>> model = BayesianLDA(Jeffreys(), proportion_prior=Dirichlet({"a": 6, "b": 0.0001}))
    >>> model.fit([[1], [3], [10], [14]], ["a", "a", "b", "b"]).priors_.round(3).tolist()
    [0.8, 0.2]
    """

    concentration: Any = 1.0


class ClassProportions(ABC):
    """The distribution of the class probabilities pi in a fit."""

    is_fixed: ClassVar[bool] = False

    @property
    @abstractmethod
    def mean(self) -> Array:
        """E[pi], (K,)."""

    @abstractmethod
    def draw_posterior(self, n_draws: int, rng: np.random.Generator) -> Array:
        """Return draws (S, K) of pi, one for each posterior draw."""

    def draw_prior(self, n_draws: int, rng: np.random.Generator) -> Array:
        """Return draws (S, K) from the prior, or from the posterior if the prior is unknown."""
        return self.draw_posterior(n_draws, rng)

    def compute_log_prior(self, pi: Array) -> dict[str, Array]:
        """Return the log prior density (S,) of `pi` (S, K) up to a constant, keyed by "pi"; empty if it has none."""
        return {}

    def to_pymc(self) -> Any:
        """Add pi to the current model."""
        import pymc as pm

        return pm.Data("pi", self.mean, dims="class")

    def to_user_units(self, units: Units) -> dict[str, Any]:
        """Return the estimator arguments that reproduce these proportions."""
        return {}

    def describe(self) -> list[str]:
        """Return the description lines for `summary`."""
        return []


@dataclass(frozen=True)
class DirichletProportions(ClassProportions):
    """pi | labels ~ Dirichlet(concentration + counts), independently of the other parameters.

    `draws` (S, K) is set if NUTS sampled pi.
    """

    concentration: Array
    counts: Array
    draws: Array | None = None

    @classmethod
    def resolve(cls, user_prior: Dirichlet, classes: Classes, labels: Array, counts: Array) -> DirichletProportions:
        """Read the concentration of `user_prior` for the fitted `labels`."""
        values = (
            [user_prior.concentration] * len(labels)
            if np.isscalar(user_prior.concentration)
            else user_prior.concentration
        )
        concentration = classes.read_values(values, labels, "Dirichlet prior")
        if concentration.min() <= 0:
            raise ValueError(
                f"The concentration of the Dirichlet prior must be positive; got {concentration.tolist()}."
            )
        return cls(concentration, counts)

    @property
    def mean(self) -> Array:
        posterior_concentration = self.counts + self.concentration
        return posterior_concentration / posterior_concentration.sum()

    def draw_posterior(self, n_draws: int, rng: np.random.Generator) -> Array:
        if self.draws is not None:
            return self.draws
        return rng.dirichlet(self.counts + self.concentration, n_draws).clip(MIN_PROBABILITY)

    def draw_prior(self, n_draws: int, rng: np.random.Generator) -> Array:
        return rng.dirichlet(self.concentration, n_draws).clip(MIN_PROBABILITY)

    def compute_log_prior(self, pi: Array) -> dict[str, Array]:
        return {"pi": np.log(pi) @ (self.concentration - 1)}

    def to_pymc(self) -> Any:
        import pymc as pm

        return pm.Dirichlet("pi", self.concentration, dims="class")

    def to_user_units(self, units: Units) -> dict[str, Any]:
        return {"proportion_prior": Dirichlet(units.index_by_class(self.concentration))}

    def describe(self) -> list[str]:
        displayed_values = self.concentration[: MAX_DISPLAYED_ITEMS if np.ptp(self.concentration) else 1]
        return [f"class probabilities: Dirichlet({', '.join(f'{value:g}' for value in displayed_values)})"]


@dataclass(frozen=True)
class FixedProportions(ClassProportions):
    """pi (K,) is known."""

    is_fixed = True

    pi: Array

    @property
    def mean(self) -> Array:
        return self.pi

    def draw_posterior(self, n_draws: int, rng: np.random.Generator) -> Array:
        return np.tile(self.pi, (n_draws, 1))

    def to_user_units(self, units: Units) -> dict[str, Any]:
        return {"priors": units.index_by_class(self.pi)}

    def describe(self) -> list[str]:
        return [("class probabilities: fixed by the argument priors")]


@dataclass(frozen=True)
class SampledProportions(ClassProportions):
    """Draws (S, K) from a user-defined model, whose prior is unknown."""

    draws: Array

    @property
    def mean(self) -> Array:
        return self.draws.mean(axis=0)

    def draw_posterior(self, n_draws: int, rng: np.random.Generator) -> Array:
        return self.draws

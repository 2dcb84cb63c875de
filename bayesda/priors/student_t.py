"""The Student-t likelihood, and the prior on its degrees of freedom."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from bayesda.latent.student_t import MIN_NU, NU_RATE, NU_SHAPE
from bayesda.priors.base import validate_positive
from bayesda.utils.arrays import Array


@dataclass(frozen=True)
class StudentT:
    """A multivariate Student t distribution for each class, for the `likelihood` argument.

    It has heavier tails than the normal distribution, so rows far from their class mean are downweighted, and outliers
    have little influence. `covariance_` and the posterior variable `Sigma` are then the scale matrix, and the
    covariance is `nu / (nu - 2)` times as large. At most 200 numeric features are supported.

    Parameters
    ----------
    nu : float, optional
        The degrees of freedom, which all classes share. A value of 4 gives heavy tails, and 30 is nearly normal. By
        default, it is estimated, under a Gamma(2, 0.1) prior that is restricted to values above 1.

    Attributes
    ----------
    nu
        The value that was passed to the constructor.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, StudentT
    >>> X, y = load_iris(return_X_y=True)
    >>> model = BayesianLDA(likelihood=StudentT(), random_state=0).fit(X, y)
    >>> 5 < float(model.idata_.posterior["nu"].median()) < 15
    True
    """

    nu: float | None = None

    def __post_init__(self) -> None:
        validate_positive(self, "nu", optional=True)


@dataclass(frozen=True)
class DegreesOfFreedomPrior:
    """The prior on nu: `fixed_nu` if set, and otherwise Gamma(shape, rate) truncated below at `min_nu`."""

    fixed_nu: float | None
    shape: float = NU_SHAPE
    rate: float = NU_RATE
    min_nu: float = MIN_NU

    def compute_log_density(self, nu: Array) -> dict[str, Array]:
        """Return the log prior density (S,) of `nu` up to a constant, keyed by "nu"; empty if nu is fixed."""
        return {} if self.fixed_nu else {"nu": (self.shape - 1) * np.log(nu) - self.rate * nu}

    def draw(self, n_draws: int, rng: np.random.Generator) -> Array:
        """Draw nu (S,) from the prior."""
        if self.fixed_nu:
            return np.full(n_draws, float(self.fixed_nu))
        distribution = stats.gamma(self.shape, scale=1 / self.rate)
        return distribution.ppf(rng.uniform(distribution.cdf(self.min_nu), 1, n_draws))

    def to_pymc(self) -> Any:
        """Add `nu` to the current model."""
        import pymc as pm

        if self.fixed_nu:
            return pm.Data("nu", float(self.fixed_nu))
        return pm.Truncated("nu", pm.Gamma.dist(self.shape, self.rate), lower=self.min_nu)

    def describe(self) -> str:
        """Return a one-line description for `summary`."""
        nu_text = f"nu = {self.fixed_nu:g}" if self.fixed_nu else f"a Gamma({self.shape:g}, {self.rate:g}) prior on nu"
        return f"likelihood: Student t with nu degrees of freedom and the scale matrix Sigma, with {nu_text}"

"""Priors on the standard deviations for the LKJ prior: a log-normal, or any PyMC distribution."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import lognorm

from bayesda.empirical_bayes.lkj_hyperparameters import estimate_sigma
from bayesda.priors.base import Units, validate_positive
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.utils.arrays import Array

VAGUE_SIGMA = 1.0


@dataclass(frozen=True)
class LogNormal:
    """A log-normal prior on the within-class standard deviations, for the `sd` argument of `LKJ`.

    Parameters
    ----------
    median : float, sequence or mapping by column, optional
        The prior median of each standard deviation, in the units of `X`. The default is the pooled within-class
        standard deviation.
    sigma : float, optional
        The prior standard deviation on the log scale. The default is 1, at which a standard deviation is within a
        factor of 7 of its median with probability 0.95. For QDA with the default `median`, it is instead estimated from
        how much the standard deviations differ between the classes.

    Attributes
    ----------
    median, sigma
        The values that were passed to the constructor.

    Examples
    --------
    >>> from bayesda import LKJ, LogNormal
    >>> LKJ(sd=LogNormal({"height": 7, "weight": 11}, sigma=0.3)).sd.sigma
    0.3
    """

    median: Any = None
    sigma: float | None = None

    def __post_init__(self) -> None:
        validate_positive(self, "sigma", optional=True)


@dataclass(frozen=True, kw_only=True)
class LogNormalScales:
    """log sd ~ Normal(log_median, sigma), with `log_median` (p,) in the working space."""

    log_median: Array
    sigma: float
    is_estimated: bool

    def to_log_normal(self) -> LogNormalScales:
        """Return the log-normal form that `CovariancePotential` requires."""
        return self

    def validate_usable(self) -> None:
        """Do nothing: unlike a PyMC distribution, this prior is always restored from a saved model."""

    def compute_log_density(self, sd: Array) -> Array:
        """Return the elementwise log density of `sd` (..., p)."""
        return lognorm.logpdf(sd, self.sigma, scale=np.exp(self.log_median))

    def draw(self, n_draws: int, n_groups: int, rng: np.random.Generator) -> Array:
        """Draw standard deviations (S, G, p) from the prior."""
        return rng.lognormal(self.log_median, self.sigma, (n_draws, n_groups, len(self.log_median)))

    def pymc_dist(self, n_groups: int) -> Any:
        """Return the prior as a PyMC random variable (G, p)."""
        import pymc as pm

        return pm.LogNormal.dist(self.log_median, self.sigma, shape=(n_groups, len(self.log_median)))

    def pymc_logp(self, sd: Any) -> Any:
        """Return the elementwise log density of `sd` as a symbolic tensor."""
        import pymc as pm

        return pm.logp(pm.LogNormal.dist(self.log_median, self.sigma), sd)

    def to_user_units(self, units: Units) -> LogNormal:
        """Return the specification that reproduces this prior."""
        return LogNormal(units.sd_to_user_units(np.exp(self.log_median)), self.sigma)

    def describe(self) -> str:
        """Return a short description for `summary`."""
        median_text = "the pooled estimates" if self.is_estimated else "the specified medians"
        return f"LogNormal(sigma={self.sigma:.2g}) centered on {median_text}"


@dataclass(frozen=True, kw_only=True)
class PyMCScales:
    """A PyMC `distribution` in the user's units, over all `n_columns`, with the interface of `LogNormalScales`.

    `column_indices` (p,) are the columns of the working space, and `scale` (p,) their units. A saved model stores only
    the name of the distribution.
    """

    distribution: Any
    n_columns: int
    column_indices: Array
    scale: Array

    is_estimated = False

    def to_log_normal(self) -> LogNormalScales:
        """Return the default prior, an approximation that suffices to choose the parameterization for NUTS."""
        return LogNormalScales(log_median=np.zeros(len(self.column_indices)), sigma=VAGUE_SIGMA, is_estimated=True)

    def validate_usable(self) -> None:
        if isinstance(self.distribution, str):
            raise ValueError(
                "This model was loaded from a file, which stores only the name of its PyMC prior on the standard "
                f"deviations ({self.distribution}). Set covariance_prior=LKJ(sd=...) again and refit."
            )
        if self.distribution.type.shape not in ((), (1,), (self.n_columns,)):
            raise ValueError(
                f"LKJ prior: sd must be scalar or have one entry for each of the {self.n_columns} columns."
            )

    def compute_log_density(self, sd: Array) -> Array:
        self.validate_usable()
        return self.pymc_logp(sd).eval()

    def draw(self, n_draws: int, n_groups: int, rng: np.random.Generator) -> Array:
        import pymc as pm

        self.validate_usable()
        return np.reshape(pm.draw(self.pymc_dist(n_groups), n_draws, random_seed=rng), (n_draws, n_groups, -1))

    def pymc_dist(self, n_groups: int) -> Any:
        from pymc.distributions.shape_utils import change_dist_size

        return change_dist_size(self.distribution, (n_groups, self.n_columns))[:, self.column_indices] / self.scale

    def pymc_logp(self, sd: Any) -> Any:
        import pymc as pm
        import pytensor.tensor as pt

        all_column_sd = pt.ones((*sd.shape[:-1], self.n_columns))[..., self.column_indices].set(sd * self.scale)
        return pm.logp(self.distribution, all_column_sd)[..., self.column_indices] + np.log(self.scale)

    def to_user_units(self, units: Units) -> Any:
        return self.distribution

    def describe(self) -> str:
        return get_distribution_name(self.distribution)


type Scales = LogNormalScales | PyMCScales


def is_scale_prior(value: Any) -> bool:
    """Return whether `value` is valid for `LKJ(sd=...)`. A string names the PyMC distribution of a saved model."""
    return isinstance(value, LogNormal | str) or hasattr(value, "owner")  # duck typing avoids the slow import of PyMC


def get_distribution_name(distribution: Any) -> str:
    """Return the name under which a PyMC distribution is saved. Saving the distribution would require pickle."""
    return distribution if isinstance(distribution, str) else str(distribution.owner.op.name)


def resolve_scales(
    user_prior: Any, standardized: StandardizedStatistics, units: Units, pooling: float, *, shared: bool
) -> Scales:
    """Convert `user_prior` on the standard deviations to the working space."""
    if isinstance(user_prior, LogNormal):
        log_median = np.log(units.read_sd(user_prior.median, "median"))
        sigma = user_prior.sigma or (
            estimate_sigma(standardized, pooling) if user_prior.median is None and not shared else VAGUE_SIGMA
        )
        return LogNormalScales(log_median=log_median, sigma=sigma, is_estimated=user_prior.median is None)
    return PyMCScales(
        distribution=user_prior,
        n_columns=len(units.columns.input_names),
        column_indices=units.columns.input_indices[units.space.column_indices],
        scale=units.space.scale,
    )

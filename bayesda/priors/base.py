"""The interface of covariance priors, and conversions between the user's units and the working space."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from bayesda.distributions.covariance_potential import CovariancePotential
from bayesda.distributions.gaussian import GaussianDraws
from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart
from bayesda.statistics.feature_layout import FeatureLayout
from bayesda.statistics.feature_space import FeatureSpace, StandardizedStatistics
from bayesda.tables.classes import align_by_name
from bayesda.tables.columns import Columns
from bayesda.utils.arrays import Array


def validate_positive(prior: object, name: str, *, optional: bool = False, allow_zero: bool = False) -> None:
    """Raise ValueError unless the field `name` of `prior` is a finite positive number.

    None is accepted if `optional`, and 0 if `allow_zero`.
    """
    value = getattr(prior, name)
    if value is None and optional:
        return
    if not (isinstance(value, Real) and math.isfinite(value) and (float(value) > 0 or (allow_zero and value == 0))):
        requirement = "non-negative" if allow_zero else "positive"
        raise ValueError(f"{type(prior).__name__} prior: {name} must be a {requirement} number; got {value!r}.")


def validate_fraction(prior: object, name: str) -> None:
    """Raise ValueError unless the field `name` of `prior` is None or a number from 0 to 1."""
    validate_positive(prior, name, optional=True, allow_zero=True)
    if (value := getattr(prior, name) or 0) > 1:
        raise ValueError(f"{type(prior).__name__} prior: {name} must be at most 1; got {value!r}.")


def read_per_feature_values(
    values: Any, columns: Columns, column_indices: Array, parameter_name: str, *, positive: bool = False
) -> Array | None:
    """Return a prior's value for each of `column_indices`, or None if `values` is None.

    A mapping may omit the other columns. `parameter_name` is used in error messages.
    """
    if values is None:
        return None
    names = np.array(columns.coded_names)
    if hasattr(values, "keys"):
        selected_values = align_by_name(values, names[column_indices], f"The prior's {parameter_name}")
    else:
        input_values = np.full(len(columns.input_names), values) if np.ndim(values) == 0 else values
        selected_values = align_by_name(input_values, np.array(columns.input_names), f"The prior's {parameter_name}")[
            columns.input_indices[column_indices]
        ]
    if positive and selected_values.min() <= 0:
        raise ValueError(f"The prior's {parameter_name} must be positive; got {values!r}.")
    return selected_values


@dataclass(frozen=True)
class Units:
    """The columns, labels and feature space that convert a prior between the user's units and the working space."""

    space: FeatureSpace
    columns: Columns
    labels: Array

    @cached_property
    def features(self) -> Array:
        """The names (p,) of the columns in the working space."""
        return np.array(self.columns.coded_names, object)[self.space.column_indices]

    def select_numeric(self, layout: FeatureLayout) -> Units:
        """Return the units of the numeric features only."""
        return replace(self, space=layout.select_numeric_space(self.space))

    def read_sd(self, values: Any, parameter_name: str) -> Array:
        """Convert standard deviations to the working space (q,). The default is 1, the pooled within-class sd."""
        user_sd = read_per_feature_values(
            values, self.columns, self.space.column_indices, parameter_name, positive=True
        )
        return np.ones(self.space.n_axes) if user_sd is None else self.space.sd_to_axes(user_sd)

    def location_to_user_units(self, location: Array) -> dict[str, float]:
        """Convert a `location` (q,) to the user's units, keyed by feature name."""
        values = self.space.center + self.space.to_features(location) * self.space.scale
        return dict(zip(self.features, values.tolist(), strict=True))

    def sd_to_user_units(self, sd: Array) -> dict[str, float]:
        """Convert `sd` (q,) to the user's units, keyed by feature name. This inverts `read_sd`."""
        return dict(zip(self.features, self.space.sd_from_axes(sd).tolist(), strict=True))

    def index_by_class(self, values: Array) -> dict[Any, float]:
        """Return `values` (K,) keyed by class label."""
        return dict(zip(self.labels.tolist(), values.tolist(), strict=True))


@dataclass(frozen=True, kw_only=True)
class CollapsedStatistics:
    """The sufficient statistics for the covariances after integrating out the means.

        p(rows | Sigma_g) is proportional to |Sigma_g|^(-n_obs_g / 2) exp(-tr(scatter_g Sigma_g^-1) / 2)
        mu_k | Sigma, rows ~ Normal(location_k, Sigma / kappa_k)

    `location` is (K, q), `kappa` (K,), `scatter` (G, q, q) and `n_obs` (G,).
    """

    location: Array
    kappa: Array
    scatter: Array
    n_obs: Array
    n_features: int


class CholeskyDistribution(NamedTuple):
    """A prior on the Cholesky factors L (G, p, p), as `pm.CustomDist` takes it.

    `logp` may have factors that `dist` does not draw from.
    """

    dist: Callable[[Any], Any]
    logp: Callable[[Any], Any]


class VariableNames(NamedTuple):
    """Variable and dimension names of the numeric features' means and covariances, in `idata_` and in PyMC."""

    mu: str = "mu"
    sigma: str = "Sigma"
    feature: str = "feature"
    feature_bis: str = "feature_bis"


# With categorical features, `mu` and `Sigma` cover all columns and are derived from these variables.
NUMERIC_VARIABLE_NAMES = VariableNames("mu_numbers", "Sigma_numbers", "number", "number_bis")


class CovariancePrior(ABC):
    """A resolved prior on G covariances."""

    conjugate: ClassVar[bool]  # whether `compute_conjugate_posterior` gives the posterior, so that no sampler is needed
    flat_means: ClassVar[bool] = False  # whether it replaces the prior on the means by a flat one

    @classmethod
    @abstractmethod
    def resolve(cls, user_prior: Any, standardized: StandardizedStatistics, units: Units, *, shared: bool) -> Self:
        """Convert `user_prior` to the working space, and estimate its unspecified hyperparameters."""

    def regularize_for_missing_values(self, complete: StandardizedStatistics, expected: StandardizedStatistics) -> Self:
        """Return the prior to use with missing values.

        The likelihood is unbounded in any direction in which the `complete` rows have zero variance.
        """
        return self

    def regularize_for_student_t(self, weighted: StandardizedStatistics) -> Self:
        """Return the prior to use with Student-t classes, whose likelihood is unbounded if enough rows are tied."""
        return self

    @staticmethod
    def get_user_sd(user_prior: Any) -> Any:
        """Return the standard deviations in whose units `user_prior` is isotropic, or None if it specifies none."""
        return None

    @staticmethod
    def needs_nuts(user_prior: Any) -> bool:
        """Return whether `user_prior` requires NUTS because the default sampler does not support it."""
        return False

    @property
    @abstractmethod
    def is_estimated(self) -> bool:
        """Whether any hyperparameter was estimated from the data."""

    @property
    def borrowed_row_counts(self) -> Array | float:
        """The degrees of freedom (G,) that the other classes' rows add to each covariance."""
        return 0.0

    def get_pooling(self) -> tuple[float, Array]:
        """Return the weight of the other classes' rows in each prior, and the sizes (K,) to which they are rescaled."""
        return 0.0, np.ones(0)

    def compute_conjugate_posterior(self, statistics: CollapsedStatistics) -> NormalInverseWishart:
        """Return the posterior of a `conjugate` prior."""
        raise TypeError(f"{type(self).__name__} is not conjugate.")

    @abstractmethod
    def build_potential(self, statistics: CollapsedStatistics) -> CovariancePotential:
        """Build the covariances' posterior potential for a sampler. It is approximate if the prior `needs_nuts`."""

    @abstractmethod
    def compute_log_density(self, draws: GaussianDraws) -> Array:
        """Return the log prior density (S,) of each draw's covariances, up to a constant."""

    @abstractmethod
    def draw(self, n_draws: int, rng: np.random.Generator) -> Array | None:
        """Draw covariance factors (S, G, p, p) from the prior, or return None if it is improper."""

    @abstractmethod
    def to_pymc(self) -> CholeskyDistribution:
        """Return the prior as a PyMC distribution on Cholesky factors."""

    @abstractmethod
    def to_user_units(self, units: Units) -> Any:
        """Return the specification that reproduces this prior, with every hyperparameter set."""

    @abstractmethod
    def describe(self) -> str:
        """Return a one-line description for `summary`."""

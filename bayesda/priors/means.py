"""The interface of priors on the class means, and the normal prior."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from bayesda.distributions.conditional_means import ConditionalMeans
from bayesda.distributions.gaussian import GaussianDraws, draw_means
from bayesda.empirical_bayes.center_errors import CenterError
from bayesda.empirical_bayes.shrinkage import estimate_kappa
from bayesda.empirical_bayes.sparse_shifts import SparseShifts
from bayesda.priors.base import CollapsedStatistics, Units, VariableNames, read_per_feature_values, validate_positive
from bayesda.statistics.feature_space import FeatureSpace, StandardizedStatistics
from bayesda.tables.classes import Classes
from bayesda.tables.columns import Columns
from bayesda.utils.arrays import Array
from bayesda.utils.messages import format_names


class LabeledDraws(NamedTuple):
    """Draws (S, ...) in the user's units, and the coordinates of each dimension after the first."""

    values: Array
    coords: dict[str, Array]


class MeansPrior(ABC):
    """A resolved prior on K means. Given its hyperparameters, if it has any, it is normal.

    Hyperparameter draws are passed as a dict of arrays (S, ...) in the working space, keyed by their `idata_` names.
    """

    is_estimated: bool  # whether any hyperparameter was estimated from the data
    center_errors: tuple[CenterError, ...] = ()  # what the posterior omits by treating estimated centers as known

    @abstractmethod
    def collapse(self, standardized: StandardizedStatistics, *, shared: bool) -> CollapsedStatistics:
        """Integrate out the means. Their contribution to the scatter is omitted if it varies between draws."""

    @abstractmethod
    def compute_log_density(self, draws: GaussianDraws, hyperparameters: dict[str, Array]) -> dict[str, Array]:
        """Return log prior densities (S,) of the means and hyperparameters by variable name, up to constants."""

    @abstractmethod
    def draw(self, factor: Array, n_classes: int, rng: np.random.Generator) -> GaussianDraws:
        """Draw the means, given factors (S, G, q, q) of the covariances."""

    @abstractmethod
    def to_pymc(
        self, chol: Any, mode: Array, standardized: StandardizedStatistics, units: Units, names: VariableNames
    ) -> Any:
        """Add `mu` to the current model, given the standardized covariances' Cholesky factors and their `mode`."""

    @abstractmethod
    def to_user_units(self, units: Units) -> Any:
        """Return the specification that reproduces this prior, with every hyperparameter set."""

    @abstractmethod
    def describe(self) -> str:
        """Return a one-line description for `summary`."""

    def draw_mean_correction(self, n_draws: int, rng: np.random.Generator) -> Array | None:
        """Draw corrections (S, K, q) to the draws of the means: the sum of `center_errors`, or None."""
        return (
            np.sum([error.draw(n_draws, rng) for error in self.center_errors], axis=0) if self.center_errors else None
        )

    def label_hyperparameters(self, hyperparameters: dict[str, Array], units: Units) -> dict[str, LabeledDraws]:
        """Return the hyperparameter draws with the names, units and coordinates of `to_pymc`."""
        return {}

    def read_trace(self, trace: dict[str, Array], units: Units) -> dict[str, Array]:
        """Convert draws (S, ...) of the PyMC model to the working space. This inverts `label_hyperparameters`."""
        return {}

    @abstractmethod
    def compute_conditional_means(
        self,
        draws: GaussianDraws,
        hyperparameters: dict[str, Array],
        standardized: StandardizedStatistics,
        rng: np.random.Generator,
    ) -> ConditionalMeans:
        """Return the distribution of the means given all other variables, for each posterior draw."""


@dataclass(frozen=True)
class NormalMeans:
    """A normal prior on the class means, for the `mean_prior` argument.

    It shrinks all differences between the classes equally. An estimated `strength` is chosen for prediction. If only a
    few features or classes differ, it shrinks their differences too much, and their intervals contain the true values
    less often than stated.

    Parameters
    ----------
    center : float, sequence or mapping by column, optional
        The prior mean, in the units of `X`. The default is the mean of the class means. To give each class its own
        center, pass a mapping from the label to the center, or a table with one row per class.
    strength : float, optional
        The weight of the prior, expressed as a number of rows, so 0.01 is almost flat. By default, it is estimated from
        the data.

    Attributes
    ----------
    center, strength
        The values that were passed to the constructor.

    Notes
    -----
    For a class with the covariance matrix Sigma, the prior on its mean is `Normal(center, Sigma / strength)`.

    Examples
    --------
    >>> from bayesda import BayesianLDA, InverseWishart, NormalMeans
    >>> model = BayesianLDA(InverseWishart(), mean_prior=NormalMeans(center={"a": 0, "b": 20}, strength=2))
    >>> model.fit([[1], [3], [10], [14]], ["a", "a", "b", "b"]).means_.round(6).tolist()  # halfway to each
    [[1.0], [16.0]]
    """

    center: Any = None
    strength: float | None = None

    def __post_init__(self) -> None:
        validate_positive(self, "strength", optional=True)


def label_centers(user_prior: NormalMeans, classes: Classes) -> NormalMeans:
    """Return `user_prior` with any positional per-class centers keyed by class label."""
    if hasattr(user_prior.center, "keys") or np.ndim(user_prior.center) != 2:
        return user_prior
    if len(user_prior.center) != len(classes.labels):
        raise ValueError(
            f"NormalMeans prior: center has {len(user_prior.center)} rows, but needs one for each of the classes "
            f"{format_names(classes.labels)}."
        )
    classes.validate_positional_order(np.arange(len(classes.labels)), "The prior's center")
    return replace(user_prior, center=dict(zip(classes.labels.tolist(), user_prior.center, strict=True)))


def read_centers(center: Any, columns: Columns, column_indices: Array, labels: Array) -> Array | None:
    """Return the common center (1, p) or per-class centers (K, p) at `column_indices`; None if `center` is None."""
    if center is None:
        return None
    if isinstance(center, pd.DataFrame):
        center = dict(center.iterrows())
    if hasattr(center, "keys") and _is_keyed_by_class(
        dict(center.items()), columns.coded_names, column_indices, labels
    ):
        if missing_labels := [label for label in labels.tolist() if label not in center.keys()]:  # noqa: SIM118
            raise ValueError(
                f"NormalMeans prior: center lacks the class {format_names(missing_labels)}. Give a center for each "
                "class."
            )
        rows = [center[label] for label in labels.tolist()]
    else:
        rows = [center]
    return np.array([read_per_feature_values(row, columns, column_indices, "center") for row in rows])


def _is_keyed_by_class(center: dict[Any, Any], names: tuple[str, ...], column_indices: Array, labels: Array) -> bool:
    if any(hasattr(value, "keys") or np.ndim(value) for value in center.values()):
        return True
    has_all_column_names = {names[j] for j in column_indices} <= set(map(str, center))
    return not has_all_column_names and any(label in center for label in labels.tolist())


@dataclass(frozen=True, kw_only=True)
class NormalMeansPrior(MeansPrior):
    """mu_k | Sigma_k ~ Normal(center_k, Sigma_k / kappa_0), with `center` (q,) or (K, q). A `kappa_0` of 0 is flat."""

    center: Array
    kappa_0: float
    is_estimated: bool
    center_errors: tuple[CenterError, ...] = ()

    @classmethod
    def resolve(cls, user_prior: NormalMeans, standardized: StandardizedStatistics, units: Units) -> Self:
        """Convert `user_prior` to the working space, and estimate its unspecified hyperparameters."""
        centers = read_centers(user_prior.center, units.columns, units.space.column_indices, units.labels)
        center = np.zeros(standardized.n_axes) if centers is None else units.space.location_to_axes(centers)
        if center.ndim == 2 and len(center) == 1:
            center = center[0]
        kappa_0 = user_prior.strength or estimate_kappa(standardized, center).kappa_0
        return cls(
            center=center, kappa_0=kappa_0, is_estimated=user_prior.center is None or user_prior.strength is None
        )

    @classmethod
    def estimate_common_center(cls, standardized: StandardizedStatistics) -> Self:
        """Return the prior `NormalMeans()`."""
        center = np.zeros(standardized.n_axes)
        return cls(center=center, kappa_0=estimate_kappa(standardized, center).kappa_0, is_estimated=True)

    @classmethod
    def from_sparse_shifts(cls, shifts: SparseShifts, space: FeatureSpace) -> Self:
        """Return the closed form's default prior. The `space` of wide data must span `find_shift_directions`."""
        center = space.location_to_axes(space.center + space.scale * shifts.centers)
        return cls(center=center, kappa_0=shifts.kappa_0, is_estimated=True, center_errors=shifts.errors)

    @classmethod
    def make_flat(cls, n_axes: int) -> Self:
        """Return the improper uniform prior."""
        return cls(center=np.zeros(n_axes), kappa_0=0.0, is_estimated=False)

    def _condition_on_statistics(self, standardized: StandardizedStatistics) -> ConditionalMeans:
        return ConditionalMeans.from_prior(
            standardized.counts, standardized.means, self.center.reshape(1, -1, standardized.n_axes), self.kappa_0
        )

    def collapse(self, standardized: StandardizedStatistics, *, shared: bool) -> CollapsedStatistics:
        """Integrate out the means.

        A flat prior has no factor |Sigma|^(-1/2) to cancel the integral's, so each class loses one degree of freedom.
        """
        means = self._condition_on_statistics(standardized)
        return CollapsedStatistics(
            location=means.location[0],
            kappa=means.kappa[0],
            scatter=standardized.get_group_scatter(shared) + means.compute_scatter(shared)[0],
            n_obs=standardized.get_group_counts(shared) if self.kappa_0 else standardized.get_group_df(shared),
            n_features=standardized.n_features,
        )

    def compute_conditional_means(
        self,
        draws: GaussianDraws,
        hyperparameters: dict[str, Array],
        standardized: StandardizedStatistics,
        rng: np.random.Generator,
    ) -> ConditionalMeans:
        means = self._condition_on_statistics(standardized)
        return ConditionalMeans.from_location(means.location, means.kappa)

    def compute_log_density(self, draws: GaussianDraws, hyperparameters: dict[str, Array]) -> dict[str, Array]:
        if not self.kappa_0:
            return {"mu": np.zeros(len(draws))}
        distances = draws.compute_paired_distances(np.broadcast_to(self.center, draws.mean.shape))
        return {"mu": -(self.kappa_0 * distances + draws.log_det).sum(axis=0) / 2}

    def draw(self, factor: Array, n_classes: int, rng: np.random.Generator) -> GaussianDraws:
        location = np.broadcast_to(self.center, (n_classes, factor.shape[-1]))
        return GaussianDraws(draw_means(location, np.full(n_classes, self.kappa_0), factor, rng), factor)

    def to_pymc(
        self, chol: Any, mode: Array, standardized: StandardizedStatistics, units: Units, names: VariableNames
    ) -> Any:
        import pymc as pm

        from bayesda.distributions.whitening import Whitened

        origin, scale = units.space.center, units.space.scale
        means = self._condition_on_statistics(standardized)
        factor = scale[:, None] * mode / np.sqrt(means.kappa[0])[:, None, None]
        return pm.MvNormal(
            names.mu,
            origin + scale * np.broadcast_to(self.center, standardized.means.shape),
            chol=scale[:, None] * chol / np.sqrt(self.kappa_0),
            default_transform=Whitened(origin + scale * means.location[0], factor),
            dims=("class", names.feature),
        )

    def to_user_units(self, units: Units) -> NormalMeans:
        if self.center.ndim == 1:
            return NormalMeans(units.location_to_user_units(self.center), self.kappa_0)
        centers = map(units.location_to_user_units, self.center)
        return NormalMeans(dict(zip(units.labels.tolist(), centers, strict=True)), self.kappa_0)

    def describe(self) -> str:
        center_text = "a common center" if self.center.ndim == 1 else "the specified centers"
        if self.center_errors:
            center_text = "centers that approximate a horseshoe prior"
        return (
            f"class means: NormalMeans(strength={self.kappa_0:.3g}), which shrinks the means toward {center_text}; "
            "strength is the weight of the prior in rows"
        )

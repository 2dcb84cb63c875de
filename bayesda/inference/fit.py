"""The result of fitting: the record that every analysis reads, and that is saved."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from bayesda.dataset.outliers import OutlierReplacement
from bayesda.dataset.replicates import Replicates
from bayesda.dataset.source import InMemorySource
from bayesda.ensemble.predictive import EnsemblePredictive
from bayesda.inference.config import FitConfig
from bayesda.plan import InferencePlan
from bayesda.posterior.base import NOT_GAUSSIAN_MESSAGE
from bayesda.posterior.parameters import ParameterPosterior
from bayesda.posterior.sampled import CustomModelPosterior
from bayesda.predictive.base import Predictive
from bayesda.predictive.typicality import HeldOutTypicality
from bayesda.priors.base import Units
from bayesda.priors.means import LabeledDraws
from bayesda.priors.proportions import ClassProportions, FixedProportions
from bayesda.statistics.feature_space import FeatureSpace, StandardizedStatistics
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import Statistics
from bayesda.statistics.weights import WeightSums, scale_weights
from bayesda.tables.classes import Classes, find_class_indices
from bayesda.tables.columns import Columns
from bayesda.tables.table import Table
from bayesda.utils.arrays import Array
from bayesda.validation.assumptions import AssumptionViolations

_NO_STATISTICS_MESSAGE = "This result requires the training data. Pass X and y to bayesda.from_posterior."


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """The result of checking a fit against its training rows (see `assessment.py`). The default reports no problem.

    Attributes
    ----------
    is_overconfident
        Whether the `violations` make the model's probabilities overconfident.
    typicality
        A calibration on held-out rows that replaces the posterior's typicality formula, or None.
    """

    violations: AssumptionViolations = AssumptionViolations()
    is_overconfident: bool = False
    typicality: HeldOutTypicality | None = None

    def describe_misfit(self, *, is_student_t: bool) -> str:
        """Return the warning for an overconfident fit, with advice that depends on its likelihood."""
        description = "; ".join(self.violations.describe_shape_violations())
        if is_student_t:
            return (
                f"The classes do not follow a Student t distribution ({description}), and the predicted probabilities "
                "are overconfident. Use BayesianRDA, which calibrates its probabilities, or transform the columns."
            )
        return (
            f"The classes are not Gaussian ({description}), and cross-validation shows that the predicted "
            "probabilities are overconfident. Use BayesianRDA, which calibrates its probabilities, or transform the "
            "columns. If the tails are heavy, you can also use likelihood=bayesda.StudentT()."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit:
    """The complete state of a fitted classifier. It contains no training rows.

    Attributes
    ----------
    labels
        (K,): the labels of the fitted classes. `classes` also includes any whose rows had zero weight.
    posterior, predictive
        The distribution of the parameters, which the reports describe, and that of new rows, which scores them.
    proportions
        The class probabilities that predictions use.
    training_proportions
        (K,): the class probabilities of the training population, regardless of `priors=`.
    statistics, standardized
        The training statistics in the user's units and in the working space. Both are None for a posterior that was
        imported without its data, and `standardized` is None for a model with no mu or Sigma.
    outlier_replacement
        The rule that replaced outliers in the training rows, or None.
    replicates
        The within-group correlation that downweighted the rows, if there were `groups`.
    weight_sums
        The summary of `sample_weight`, if there was any.
    plan
        The algorithm that computed the posterior.
    config
        The configuration for refits. None for an imported posterior.
    """

    labels: Array
    classes: Classes
    columns: Columns
    space: FeatureSpace
    posterior: ParameterPosterior
    predictive: Predictive
    proportions: ClassProportions
    training_proportions: Array
    statistics: Statistics | None
    standardized: StandardizedStatistics | None
    outlier_replacement: OutlierReplacement | None = None
    replicates: Replicates | None = None
    weight_sums: WeightSums | None = None
    assessment: Assessment = Assessment()
    plan: InferencePlan
    config: FitConfig | None

    @cached_property
    def units(self) -> Units:
        """Return the converter between the user's units and the working space."""
        return Units(self.space, self.columns, self.labels)

    @property
    def first_coded_column_indices(self) -> Array:
        """Return the index of the first coded column in use of each input column."""
        return self.space.column_indices[self.columns.find_first_coded_indices(self.space.column_indices)]

    @cached_property
    def class_order(self) -> Array:
        """Return the indices (K,) into `labels` in display order: that of an ordered categorical y, or else sorted."""
        return self.classes.compute_display_order(self.labels)

    @property
    def feature_names(self) -> Array:
        """Return the names (p,) of the columns in use."""
        return self.units.features

    @property
    def dropped_names(self) -> list[str]:
        """Return the names of the dropped columns."""
        return self.columns.find_dropped_names(self.space.column_indices)

    @property
    def n_components(self) -> int:
        """Return the output width of `transform`. Dropped columns and zero-weight classes do not change it."""
        requested = None if self.config is None else self.config.n_components
        return requested or min(len(self.classes.labels) - 1, len(self.columns))

    @property
    def ensemble(self) -> EnsemblePredictive | None:
        """Return the `predictive` of a BayesianRDA, or None for another model."""
        return self.predictive if isinstance(self.predictive, EnsemblePredictive) else None

    @property
    def custom_variables(self) -> dict[str, LabeledDraws] | None:
        """Return the draws of the variables of a PyMCClassifier, or None for another model."""
        return self.posterior.base.variables if isinstance(self.posterior.base, CustomModelPosterior) else None

    @property
    def is_pooled(self) -> bool:
        """Return whether the model is closer to LDA than to QDA."""
        return self.ensemble.average_hyperparameters().pooling >= 0.5 if self.ensemble else self.posterior.shared

    def find_informative_missingness(self) -> Array:
        """Return the indices of the features in which a missing value changes the scores."""
        return self.ensemble.find_informative_missingness() if self.ensemble else np.zeros(0, int)

    @property
    def can_refit(self) -> bool:
        """Return whether the model can be refitted to other rows. An imported posterior cannot."""
        return self.config is not None

    @property
    def refit_cost(self) -> Literal["slight", "moderate", "prohibitive"]:
        """Classify the cost of a refit.

        It is "slight" for a closed form, "moderate" for a sampler or an ensemble, and "prohibitive" if the refit
        requires NUTS or is impossible.
        """
        if self.config is None or self.config.needs_nuts:
            return "prohibitive"
        return "moderate" if self.config.is_sampled or self.config.kind == "rda" else "slight"

    @property
    def pooling_weights(self) -> Array:
        """Return the weights (K,) with which per-class covariances are averaged."""
        return self.pi if self.statistics is None else self.statistics.counts / self.statistics.counts.sum()

    @cached_property
    def pi(self) -> Array:
        """Return the class probabilities (K,): their fixed values, or their posterior mean."""
        return self.proportions.mean

    @cached_property
    def log_pi(self) -> Array:
        """Return the log of `pi`."""
        return np.log(self.pi)

    @cached_property
    def pi_draws(self) -> Array:
        """Return draws (S, K) of the class probabilities, one per posterior draw."""
        return self.proportions.draw_posterior(self.posterior.monte_carlo.n_draws, self.make_rng("pi"))

    def replace_priors(self, priors: Any) -> Fit:
        """Return the fit with its class probabilities fixed at `priors`, or unchanged if `priors` is None."""
        if priors is None:
            return self
        return replace(self, proportions=FixedProportions(self.classes.read_probabilities(priors, self.labels)))

    def select_numeric(self) -> Fit:
        """Return the fit restricted to the numeric features, for analyses of its parameters. It cannot score rows."""
        posterior = ParameterPosterior(self.posterior.base)
        if (regression := self.posterior.categorical_regression) is None:
            return replace(self, posterior=posterior)
        layout = regression.layout
        numeric_statistics = layout.select_numeric_statistics(self.require_standardized())
        return replace(
            self, posterior=posterior, space=layout.select_numeric_space(self.space), standardized=numeric_statistics
        )

    def matches_config(self, config: FitConfig) -> bool:
        """Return whether `config` specifies the fitted model, which `set_params` after fitting can make false."""
        if self.config is None:
            return False
        numeric_statistics = self.select_numeric().require_standardized()
        requested = config.apply_default_priors(
            numeric_statistics.counts.sum(), numeric_statistics.n_features, numeric_statistics
        )
        fields = ("covariance_prior", "mean_prior", "proportion_prior", "likelihood", "priors")
        return all(repr(getattr(requested, name)) == repr(getattr(self.config, name)) for name in fields)

    def make_rng(self, purpose: str) -> np.random.Generator:
        """Return the random generator for `purpose`. See `MonteCarlo.make_rng`."""
        return self.posterior.monte_carlo.make_rng(purpose)

    def require_statistics(self) -> Statistics:
        """Return the training statistics, or raise ValueError if the fit has none."""
        if self.statistics is None:
            raise ValueError(_NO_STATISTICS_MESSAGE)
        return self.statistics

    def require_standardized(self) -> StandardizedStatistics:
        """Return the training statistics in the working space, or raise ValueError if the fit has none."""
        if self.standardized is None:
            raise ValueError(_NO_STATISTICS_MESSAGE if self.statistics is None else NOT_GAUSSIAN_MESSAGE)
        return self.standardized

    def get_class_indices(self, labels: Any, name: str) -> Array:
        """Return the indices of one or more `labels` among the fitted classes. `name` is the argument's, for errors."""
        return find_class_indices(labels, self.labels, name, self.classes.labels)

    def read_rows(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> tuple[Table, Rows]:
        """Read labeled rows, coded by the columns and classes of this fit."""
        source = InMemorySource.read(X, y, sample_weight, self.columns, groups=groups)
        return source.table, source.read_rows(self.labels, self.classes.labels)

    def preprocess_rows(self, rows: Rows) -> Rows:
        """Preprocess training rows as fitting did: normalize the weights, downweight replicates, replace outliers."""
        if self.weight_sums is not None and self.weight_sums.is_relative:
            scales = self.weight_sums.compute_scales(self.labels)
            rows = replace(rows, weights=scale_weights(rows.weights, scales[rows.codes]))
        if self.replicates is not None and rows.groups is not None:
            rows = replace(rows, weights=rows.weights * self.replicates.compute_weight_factors(rows))
        return rows if self.outlier_replacement is None else self.outlier_replacement.apply_to_rows(rows)

    def expand_classes(self, values: Array, fill_value: float) -> Array:
        """Expand the first axis from the fitted classes to all classes, with `fill_value` for the unfitted ones."""
        expanded = np.full((len(self.classes.labels), *values.shape[1:]), fill_value)
        expanded[np.searchsorted(self.classes.labels, self.labels)] = values
        return expanded

    def expand_columns(self, values: Array) -> Array:
        """Expand the last axis from the columns in use to all columns, with zeros for the dropped ones."""
        expanded = np.zeros((*values.shape[:-1], len(self.columns)))
        expanded[..., self.space.column_indices] = values
        return expanded

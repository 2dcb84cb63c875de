"""The generative model of LDA or QDA, with every default resolved."""

from dataclasses import dataclass

from bayesda.distributions.categorical_regression import CategoricalRegression
from bayesda.inference.fit import Fit
from bayesda.priors.base import NUMERIC_VARIABLE_NAMES, Units, VariableNames
from bayesda.priors.joint import JointPrior
from bayesda.priors.proportions import ClassProportions
from bayesda.statistics.feature_space import StandardizedStatistics


@dataclass(frozen=True)
class GenerativeModel:
    """The priors and the data of LDA or QDA.

    `prior` and `numeric_statistics` cover only the numeric features; `regression` models any indicator columns given
    those. `full_statistics` and `units` cover both kinds of column.
    """

    prior: JointPrior
    proportions: ClassProportions
    numeric_statistics: StandardizedStatistics
    full_statistics: StandardizedStatistics
    units: Units
    regression: CategoricalRegression | None
    shared: bool

    @classmethod
    def from_fit(cls, fit: Fit) -> GenerativeModel:
        """Return the generative model of an existing fit."""
        posterior, numeric_statistics = fit.posterior, fit.select_numeric().require_standardized()
        full_statistics, prior = fit.require_standardized(), posterior.base.require_prior()
        return cls(
            prior,
            fit.proportions,
            numeric_statistics,
            full_statistics,
            fit.units,
            posterior.categorical_regression,
            posterior.shared,
        )

    @property
    def numeric_units(self) -> Units:
        """Return `units` restricted to the numeric features."""
        if self.regression is None:
            return self.units
        return self.units.select_numeric(self.regression.layout)

    @property
    def variable_names(self) -> VariableNames:
        """Return the names of the PyMC variables for the parameters of the numeric features."""
        return VariableNames() if self.regression is None else NUMERIC_VARIABLE_NAMES

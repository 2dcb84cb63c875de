"""The terms that BayesianRDA adds to the log density of the numeric features: categorical features and missingness.

Categorical features have two terms: one allows for their dependence on all other features, and one assumes none.
Each member estimates the weight of each term from held-out rows.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln, softmax

from bayesda.distributions.categorical_regression import CategoricalRegression, DiscreteRegression, GaussianTerm
from bayesda.empirical_bayes.categorical_effects import estimate_categorical_regression
from bayesda.predictive.base import Scorer
from bayesda.statistics.feature_layout import FeatureLayout
from bayesda.statistics.feature_space import DenseSpace, FeatureSpace, StandardizedStatistics
from bayesda.statistics.marginalization import IncompleteRows, WorkingRows
from bayesda.statistics.sufficient_statistics import Statistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import JEFFREYS_PSEUDOCOUNT

# The missing fraction of a class has a Dirichlet prior centered at the pooled fraction. Its concentration, in
# rows, is log-uniform over this grid.
_CONCENTRATIONS = np.geomspace(1, 1000, 13)[:, None, None]
# The missingness of a column is scored if the Bayes factor for its dependence on the class exceeds this.
MIN_MISSINGNESS_BAYES_FACTOR = 10.0
# The prior median of the weight of each term. The weights of the two categorical terms then sum to 1.
PRIOR_TERM_WEIGHT = 0.5


@dataclass(frozen=True)
class LinearTerm:
    """The class score `slopes` z + `if_observed` (1 - missing) + `if_missing` missing. All fields are (K, q).

    An unseen level is neither observed nor missing.
    """

    slopes: Array
    if_observed: Array
    if_missing: Array

    def __call__(self, z: WorkingRows) -> Array:
        """Return the term (K, n) for the rows `z`."""
        complete_row_term = self.if_observed.sum(axis=1, keepdims=True)
        if not isinstance(z, IncompleteRows):
            return self.slopes @ z.T + complete_row_term
        is_blank = z.is_missing if z.is_unseen is None else z.is_missing & ~z.is_unseen
        return (
            self.slopes @ z.zero_filled.T
            + complete_row_term
            - self.if_observed @ z.is_missing.T
            + self.if_missing @ is_blank.T
        )


@dataclass(frozen=True, kw_only=True)
class ScoreTerms:
    """The J additive score terms, in the order of the fields. A term that does not apply to the table is None."""

    regression: DiscreteRegression | GaussianTerm | None = None
    level_proportions: Scorer | None = None
    missingness: LinearTerm | None = None

    @classmethod
    def estimate(cls, statistics: Statistics, space: FeatureSpace, data: StandardizedStatistics) -> ScoreTerms:
        """Estimate the terms from `statistics`, which are `data` in `space`."""
        layout = FeatureLayout.from_columns(statistics.columns, space)
        regression = None if layout is None else estimate_categorical_regression(layout, statistics, space, data)
        return cls(
            regression=regression,
            level_proportions=regression and regression.compute_independent_term,
            missingness=_estimate_missingness_term(statistics, space),
        )

    def compute_matching_terms(self, reference: ScoreTerms, z: WorkingRows, n_classes: int) -> Array:
        """Evaluate on `z` the terms (J, K, n) that `reference` has. A term that is None in `self` is 0."""
        pairs = [
            (self.regression, reference.regression),
            (self.level_proportions, reference.level_proportions),
            (self.missingness, reference.missingness),
        ]
        terms = [
            np.zeros((n_classes, len(z))) if term is None else term(z)
            for term, reference_term in pairs
            if reference_term
        ]
        return np.reshape(terms, (len(terms), n_classes, len(z)))

    @property
    def categorical_regression(self) -> CategoricalRegression | None:
        """The model of the categorical features."""
        return self.regression.regression if isinstance(self.regression, GaussianTerm) else self.regression

    @property
    def prior_weights(self) -> Array:
        """The prior median weights (J,) of the terms."""
        return np.array(
            [PRIOR_TERM_WEIGHT for term in (self.regression, self.level_proportions, self.missingness) if term]
        )

    @property
    def classical_weights(self) -> Array:
        """The term weights (J,) that correspond to BayesianLDA and BayesianQDA."""
        return np.array([1.0, 0.0] * bool(self.regression) + [0.0] * bool(self.missingness))

    def select_numeric_features(self, z: WorkingRows) -> WorkingRows:
        """Return the numeric features of `z`, which the candidates score."""
        return z if self.regression is None else self.regression.layout.select_numeric_features(z)

    def select_numeric_statistics(self, data: StandardizedStatistics) -> StandardizedStatistics:
        """Return the statistics of the numeric features, to which the candidates are fitted."""
        return data if self.regression is None else self.regression.layout.select_numeric_statistics(data)


def _estimate_log_proportions(counts: Array) -> tuple[Array, float]:
    """Return the smoothed log proportions (K, L) of `counts`, and the log Bayes factor for a class difference."""
    pooled = (counts.sum(axis=0) + JEFFREYS_PSEUDOCOUNT) / (counts.sum(axis=0) + JEFFREYS_PSEUDOCOUNT).sum()
    prior, sizes = _CONCENTRATIONS * pooled, counts.sum(axis=1, keepdims=True)
    log_marginal = (gammaln(prior + counts) - gammaln(prior)).sum(axis=(1, 2))
    log_marginal -= (gammaln(_CONCENTRATIONS + sizes) - gammaln(_CONCENTRATIONS)).sum(axis=(1, 2))
    # The pseudocount is proportional to the class size. Otherwise every rare level would favor the smallest class.
    smoothed = counts + prior + JEFFREYS_PSEUDOCOUNT * sizes / max(sizes.mean(), 1)
    proportions = np.tensordot(softmax(log_marginal), smoothed / smoothed.sum(axis=-1, keepdims=True), 1)
    log_bayes_factor = np.logaddexp.reduce(log_marginal) - np.log(len(prior)) - counts.sum(axis=0) @ np.log(pooled)
    return np.log(proportions), float(log_bayes_factor)


def _estimate_missingness_term(statistics: Statistics, space: FeatureSpace) -> LinearTerm | None:
    """Estimate the term log p(missingness | k) of the columns whose missingness depends on the class, if any."""
    if statistics.missing is None or not isinstance(space, DenseSpace):
        return None
    first_indices = statistics.columns.find_first_coded_indices(space.column_indices)
    observed_counts = np.minimum(
        statistics.observed.counts[:, space.column_indices[first_indices]], statistics.counts[:, None]
    )
    term = LinearTerm(*np.zeros((3, len(observed_counts), space.n_features)))
    for class_counts in np.unique(observed_counts, axis=1).T:  # columns that are missing together share one term
        log_proportions, log_bayes_factor = _estimate_log_proportions(
            np.c_[class_counts, statistics.counts - class_counts]
        )
        if log_bayes_factor > np.log(MIN_MISSINGNESS_BAYES_FACTOR) and 0 < class_counts.sum() < statistics.counts.sum():
            axes = first_indices[(observed_counts == class_counts[:, None]).all(axis=0)]
            if not statistics.columns.is_indicator[space.column_indices[axes]].all():
                # A class in which a numeric feature was never observed is already penalized by its diffuse density.
                log_proportions[class_counts == 0, 0] = np.log(
                    class_counts.sum() / statistics.counts[class_counts > 0].sum()
                )
            term.if_observed[:, axes], term.if_missing[:, axes] = log_proportions.T[..., None] / len(axes)
    return term if term.if_missing.any() else None

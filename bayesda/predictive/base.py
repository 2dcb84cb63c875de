"""The interface of a posterior predictive distribution, in the working space."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesda.plan import LooPlan
from bayesda.posterior.base import BasePosterior, CacheFreePickling
from bayesda.posterior.parameters import ParameterPosterior
from bayesda.predictive.averaging import Estimate
from bayesda.predictive.conditioned_draws import shift_to_mean_probability
from bayesda.predictive.delta import DeltaMap
from bayesda.statistics.feature_space import FeatureSpace
from bayesda.statistics.marginalization import WorkingRows
from bayesda.utils.arrays import Array, log_softmax, softmax_in_place

type Scorer = Callable[[WorkingRows], Array]


@dataclass(frozen=True)
class LooResult:
    """The log likelihoods (K, n) of training rows, each under the posterior without that row.

    `is_reliable` (n,) is the mask of valid results, and `pareto_k` (n,) is the PSIS diagnostic. `is_downdated` (n,) is
    the mask of rows that were scored by a downdate instead of PSIS.
    """

    log_likelihood: Array
    is_reliable: Array
    pareto_k: Array | None = None
    is_downdated: Array | None = None


@dataclass(frozen=True, eq=False)
class Predictive(CacheFreePickling, ABC):
    """The distribution of new rows `z` (n, q) in each class. Results are (K, n), with missing values marginalized."""

    posterior: BasePosterior | ParameterPosterior

    @abstractmethod
    def compute_log_likelihood(self, z: WorkingRows, log_pi: Array, *, precise: bool = False) -> Estimate:
        """Estimate log p(z | k) to the tolerance of the class probabilities or, if `precise`, of the scores.

        `log_pi` has the log prior class probabilities: (K,), or (K, n) if other score terms are included.
        """

    def approximate_log_likelihood(self, z: WorkingRows) -> Array:
        """Return log p(z | k), or an approximation without Monte Carlo noise that is fast for incomplete rows."""
        return self.compute_log_likelihood(z, np.zeros(len(self.posterior.mean_location()))).log_likelihood

    def describe_approximations(self) -> list[str]:
        """Return one sentence for each approximation that predictions make, other than Monte Carlo averaging."""
        return []

    def get_delta_map(self) -> DeltaMap | None:
        """Return the map to discriminant scores if it is not that of LDA or QDA; otherwise None."""
        return None

    def compute_delta_error(self, space: FeatureSpace, z: WorkingRows) -> Array:
        """Return the Monte Carlo error (n,) of the term that `delta.map_to_linear_scores` subtracts from all scores."""
        return np.zeros(len(z))

    def compute_probabilities(self, log_joint: Array) -> Array:
        """Return the softmax over classes of `log_joint` (K, n), which may be overwritten."""
        return softmax_in_place(log_joint)

    @abstractmethod
    def compute_tail_probability(self, z: WorkingRows) -> Array:
        """Return the probability that a new row of each class is farther from its center than each row of `z`."""

    @abstractmethod
    def make_draw_scorer(self, draw_indices: Array) -> Scorer:
        """Return a function from rows to log p(z | k, draw), (K, n, S), up to a term common to the classes."""

    def make_conditional_scorer(self, log_pi_draws: Array, log_pi: Array, max_draw_count: int) -> Scorer:
        """Return a function from rows to log joint densities (K, n, S), under draws conditioned on each row.

        Their class probabilities average to the predictive ones. `log_pi_draws` is (all draws, K). The default
        shifts the unconditional scores to that mean.
        """
        draw_indices = self.posterior.monte_carlo.order[:max_draw_count]
        score_rows = self.make_draw_scorer(draw_indices)
        return lambda z: center_scores(self, z, score_rows(z) + log_pi_draws[draw_indices].T[:, None], log_pi)

    def plan_leave_one_out(self, distinct_row_count: int, observation_count: float) -> LooPlan:
        """Choose how to score held-out training rows. The default is to refit."""
        return LooPlan()

    def leave_one_out(self, z: Array, class_indices: Array, weights: Array, log_pi: Array) -> LooResult:
        """Score each training row with `weights` (n,) of it removed from the posterior, without refitting."""
        return LooResult(np.zeros((len(log_pi), len(z))), is_reliable=np.zeros(len(z), bool))


def center_scores(predictive: Predictive, z: WorkingRows, scores: Array, log_pi: Array) -> Array:
    """Shift `scores` (K, n, S) in place until their class probabilities average to those of `predictive`."""
    log_joint = predictive.compute_log_likelihood(z, log_pi).log_likelihood + log_pi[:, None]
    return shift_to_mean_probability(scores, log_softmax(log_joint))

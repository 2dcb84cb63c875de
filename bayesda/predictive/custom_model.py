"""The predictive of a user-defined PyMC model, which scores rows by the density of that model."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from bayesda.plan import LooPlan
from bayesda.posterior.base import NOT_GAUSSIAN_MESSAGE
from bayesda.posterior.sampled import CustomModelPosterior
from bayesda.predictive import delta, psis
from bayesda.predictive.averaging import Estimate, average_all_classes
from bayesda.predictive.base import LooResult, Predictive, Scorer
from bayesda.predictive.sampled import make_resampling_scorer
from bayesda.statistics.input_coding import InputCoding
from bayesda.statistics.marginalization import WorkingRows
from bayesda.utils.arrays import Array
from bayesda.utils.constants import BLOCK_SIZE
from bayesda.utils.messages import format_names

if TYPE_CHECKING:
    from bayesda.distributions.pymc_row_density import LogDensityTerms, RowDensity

# Replaces the log density -infinity, so that sums and differences are never NaN.
_LOG_ZERO = -1e30


@dataclass(frozen=True, eq=False)
class CustomModelPredictive(Predictive):
    """The average of `density` over the draws. `coding` converts rows to the input of the model.

    `log_proportions` (K,) is subtracted from `density` to give log p(x | k). It is log E[p(y = k)], or 0 if the model
    has no term for the label.
    """

    posterior: CustomModelPosterior
    density: RowDensity
    coding: InputCoding
    log_proportions: Array

    def _select_draws(self, draw_indices: Array) -> dict[str, Array]:
        return {name: variable.values[draw_indices] for name, variable in self.posterior.variables.items()}

    def _compute_terms(self, X: Array, k: int, draws: dict[str, Array]) -> tuple[Array, Array]:
        """Return the log density terms (n, S) of the label `k` and of the features."""
        block_size = max(BLOCK_SIZE // (len(next(iter(draws.values()))) * X.shape[1]), 1)
        blocks: list[LogDensityTerms] = [
            self.density(X[start : start + block_size], k, draws) for start in range(0, len(X), block_size)
        ]
        label_term, feature_term = (np.vstack(terms) for terms in zip(*blocks, strict=True))
        if (is_undefined := ~(feature_term < np.inf).all(axis=1)).any():
            raise ValueError(
                f"The PyMC model's log density is NaN or +inf for the row {format_names(X[is_undefined][0])} of X. "
                "Check for a non-integer value in a count column, or a value outside the domain of a transform."
            )
        return np.maximum(label_term, _LOG_ZERO), np.maximum(feature_term, _LOG_ZERO)

    def _compute_log_density(self, X: Array, k: int, draws: dict[str, Array]) -> Array:
        return np.add(*self._compute_terms(X, k, draws)) - self.log_proportions[k]

    @cached_property
    def _stage_draws(self) -> list[dict[str, Array]]:
        monte_carlo = self.posterior.monte_carlo
        return [self._select_draws(monte_carlo.order[stage]) for stage in monte_carlo.stages]

    def compute_log_likelihood(self, z: WorkingRows, log_pi: Array, *, precise: bool = False) -> Estimate:
        X, monte_carlo = self.coding.to_model_input(z), self.posterior.monte_carlo

        def compute_log_terms(stage: int, k: int, row_indices: Array) -> Array:
            return self._compute_log_density(X[row_indices], k, self._stage_draws[stage])

        log_weights = np.zeros((len(log_pi), monte_carlo.n_draws))
        estimate = average_all_classes(compute_log_terms, monte_carlo, log_weights, log_pi, len(X), precise)
        if (is_impossible := estimate.log_likelihood.max(axis=0) < _LOG_ZERO / 2).any():
            raise ValueError(
                f"The PyMC model gives the row {format_names(X[is_impossible][0])} zero likelihood in every class. "
                "Check X for a value outside the support of the observed distribution."
            )
        return estimate

    def get_delta_map(self) -> delta.DeltaMap:
        return delta.map_to_log_joint

    def compute_tail_probability(self, z: WorkingRows) -> Array:
        raise ValueError(NOT_GAUSSIAN_MESSAGE)

    def make_draw_scorer(self, draw_indices: Array) -> Scorer:
        draws, classes = self._select_draws(draw_indices), range(len(self.log_proportions))
        return lambda z: np.stack([self._compute_log_density(self.coding.to_model_input(z), k, draws) for k in classes])

    def make_conditional_scorer(self, log_pi_draws: Array, log_pi: Array, max_draw_count: int) -> Scorer:
        return make_resampling_scorer(self, log_pi_draws, log_pi, max_draw_count)

    def plan_leave_one_out(self, distinct_row_count: int, observation_count: float) -> LooPlan:
        has_enough_draws = self.posterior.monte_carlo.n_draws >= psis.MIN_DRAWS
        return LooPlan(shortcut="psis" if has_enough_draws else None, has_pareto_k=True)

    def leave_one_out(self, z: Array, class_indices: Array, weights: Array, log_pi: Array) -> LooResult:
        """Remove the feature term of each row by PSIS. The class proportions stay fixed, as in every other model."""
        X, monte_carlo = self.coding.to_model_input(z), self.posterior.monte_carlo
        draws = self._select_draws(monte_carlo.order[: monte_carlo.left_out_draws])
        rows, results = psis.TrainingRows(X, class_indices, weights), []
        for block in np.array_split(np.arange(len(X)), -(-len(X) * monte_carlo.left_out_draws // BLOCK_SIZE)):
            label_term, feature_term = np.stack(
                [self._compute_terms(X[block], k, draws) for k in range(len(log_pi))], axis=1
            )
            log_density = label_term + feature_term - self.log_proportions[:, None, None]
            results.append(psis.reweight_densities(log_density, rows.take(block), log_pi, feature_term))
        return psis.concatenate_results(results)

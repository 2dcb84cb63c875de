"""Cross-validation of the fitting procedure on rows simulated from the sufficient statistics (original to bayesda).

An error rate computed from the posterior draws depends heavily on the prior when the feature count approaches the row
count. Conditional on its sufficient statistics, a Gaussian sample is a uniformly random rotation of any other sample
with the same statistics. For Gaussian classes, cross-validating such a rotation is therefore equivalent in distribution
to cross-validating the real rows.
"""

from dataclasses import dataclass

from bayesda.evaluation.held_out import find_singleton_rows, score_by_refitting, score_without_refitting
from bayesda.inference.fit import Fit
from bayesda.latent.training_data import TrainingData
from bayesda.resampling.folds import make_stratified_folds
from bayesda.resampling.simulation import simulate_rows
from bayesda.statistics.rows import Rows
from bayesda.utils.arrays import Array

# Held-out errors share training rows, so their count is overdispersed: its error rate varies about like a binomial
# proportion on this fraction of the rows. `python -m benchmarks.coverage` measures the resulting interval coverage.
EFFECTIVE_ROW_FRACTION = 0.8
# Draws per chain when refitting a fold. Their Monte Carlo error is small relative to the standard error of its score.
REFIT_DRAW_COUNT = 32
# Up to this many cells, simulating three times is cheap and averages out part of the noise.
_REPEAT_COUNT, _MAX_REPEAT_CELLS_FAST_REFIT, _MAX_REPEAT_CELLS = 3, 20_000, 2000


@dataclass(frozen=True)
class CrossValidationTrial:
    """Labeled rows, and their held-out log probabilities (n, K)."""

    rows: Rows
    log_proba: Array


def run_simulated_trials(fit: Fit) -> list[CrossValidationTrial]:
    """Simulate one or several samples from the statistics of `fit`, and cross-validate each."""
    statistics = fit.require_statistics().undiscounted
    max_cells = _MAX_REPEAT_CELLS_FAST_REFIT if fit.refit_cost == "slight" else _MAX_REPEAT_CELLS
    n_trials = _REPEAT_COUNT if statistics.counts.sum() * fit.space.n_features <= max_cells else 1
    rng = fit.make_rng("error")
    return [_cross_validate(fit, simulate_rows(statistics, fit.space, rng)) for _ in range(n_trials)]


def _cross_validate(fit: Fit, rows: Rows) -> CrossValidationTrial:
    training = TrainingData(rows.summarize(fit.require_statistics()), rows).assign_groups(fit.space)
    groups = training.require_groups()
    is_singleton = find_singleton_rows(groups)
    if fit.refit_cost == "prohibitive":
        log_proba = score_without_refitting(fit, rows, rows.weights)[0]
    else:
        log_proba = score_by_refitting(
            fit, training, rows.values, make_stratified_folds(groups) * ~is_singleton, REFIT_DRAW_COUNT
        )
    log_proba[is_singleton] = fit.log_pi
    return CrossValidationTrial(rows, log_proba)

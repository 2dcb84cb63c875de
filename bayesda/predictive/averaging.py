"""Monte Carlo averages of class densities, with an adaptive number of draws per row."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bayesda.posterior.monte_carlo import MonteCarlo
from bayesda.utils.arrays import Array, log_softmax
from bayesda.utils.constants import BLOCK_SIZE


@dataclass(frozen=True)
class Estimate:
    """The likelihood of each class for each row, with Monte Carlo standard errors unless it is exact.

    Attributes
    ----------
    log_likelihood
        (K, n): log p(z | k). A rule without a single density gives it up to a term common to the classes.
    error
        (K, n): the standard error of each log likelihood. It is 0 where a closed-form approximation is used: for a
        class too improbable to get draws, or under a concentrated posterior. `precise` disables both cases.
    probability_error
        (n,): the largest standard error among the class probabilities of each row.
    """

    log_likelihood: Array
    error: Array | None = None
    probability_error: Array | None = None

    def add_error(self, added_error: Array, log_pi: Array) -> Estimate:
        """Add errors (K, n) or (K, 1) of the log likelihoods that are independent from class to class."""
        assert self.error is not None and self.probability_error is not None
        proba = np.exp(log_softmax(self.log_likelihood + log_pi.reshape(len(log_pi), -1)))
        terms = (proba * added_error) ** 2
        variances = (1 - proba) ** 2 * terms + proba**2 * (terms.sum(axis=0) - terms)
        probability_error = np.sqrt(self.probability_error**2 + variances.max(axis=0))
        return Estimate(self.log_likelihood, np.hypot(self.error, added_error), probability_error)

    def take(self, row_indices: Array) -> Estimate:
        """Select the rows at `row_indices` of an estimate that has errors."""
        return Estimate(*(values[..., row_indices] for values in vars(self).values()))

    def set_rows(self, row_indices: Array | slice, other: Estimate) -> None:
        """Overwrite the rows at `row_indices` with `other`."""
        for name, values in vars(self).items():
            values[..., row_indices] = getattr(other, name)


def broadcast_to_rows(log_pi: Array, n_rows: int) -> Array:
    """Broadcast the log class probabilities `log_pi`, (K,) or (K, n), to (K, n)."""
    return np.broadcast_to(log_pi.reshape(len(log_pi), -1), (len(log_pi), n_rows))


def compute_log_sum_and_ratios(log_terms: Array) -> tuple[Array, Array]:
    """Return the log of the sum of the terms over the last axis, and the ratio of each term to their mean."""
    max_log_term = log_terms.max(axis=-1, keepdims=True)
    terms = np.exp(log_terms - max_log_term)
    total = terms.sum(axis=-1, keepdims=True)
    terms *= log_terms.shape[-1] / total
    return (max_log_term + np.log(total))[..., 0], terms


def compute_probability_mcse(proba: Array, influence: Array, row_indices: Array, class_indices: Array) -> Array:
    """Return the largest standard error (n,) among the probabilities `proba` (K, n) of each row, by the delta method.

    `influence` (m, S) is the relative effect u_k of each draw on the density of the m (row, class) pairs that are not
    exact. The pairs are sorted by row, and every row has at least one.
    A draw changes proba_k by proba_k (u_k - sum_j proba_j u_j).
    """
    starts = np.searchsorted(row_indices, np.arange(proba.shape[1]))
    average = np.add.reduceat(proba[class_indices, row_indices][:, None] * influence, starts)
    norms = np.tile(np.sqrt(np.vecdot(average, average)), (len(proba), 1))  # for exact classes, u_k = 0
    relative = influence - average[row_indices]
    norms[class_indices, row_indices] = np.sqrt(np.vecdot(relative, relative))
    return (proba * norms).max(axis=0) / influence.shape[-1]


def average_in_stages(
    compute_log_terms: Callable[[int, int, Array], Array],
    monte_carlo: MonteCarlo,
    *,
    log_weights: Array,
    approximation: Array,
    needs_draws: Array,
    precise: Array,
    log_pi: Array,
    errors_cancel: bool = False,
) -> Estimate:
    """Estimate log[sum_s w_s exp(term_s) / sum_s w_s] for each row and class, adding draws in stages.

    A row gets no more draws once its standard errors meet the tolerances of `monte_carlo`. The criterion is per row, so
    the result does not depend on the other rows in the batch.

    Parameters
    ----------
    compute_log_terms
        `compute_log_terms(stage, k, row_indices)` returns the terms of class k, (rows, draws of that stage).
    log_weights
        (K, S), in the order of `monte_carlo.order`.
    approximation
        (K, n): the result where `needs_draws` is False.
    needs_draws, precise
        (K, n): masks of the log densities to estimate, and of the subset that must meet `score_tolerance`.
    errors_cancel
        Whether an extreme draw raises all class densities of a distant row equally, so that its probabilities do not
        change.
    """
    log_density = approximation.copy()
    log_pi = broadcast_to_rows(log_pi, approximation.shape[1])
    log_sum = np.full(approximation.shape, -np.inf)
    error = np.zeros(approximation.shape)
    probability_error = np.zeros(approximation.shape[1])
    needs_draws = needs_draws.copy()
    for stage, span in enumerate(monte_carlo.stages):
        active_rows = np.flatnonzero(needs_draws.any(axis=0))
        if not len(active_rows):
            break
        n_draws = span.stop - span.start
        weight_ratios = compute_log_sum_and_ratios(log_weights[:, span])[1]
        cumulative_log_weight = compute_log_sum_and_ratios(log_weights[:, : span.stop])[0]
        block_indices = np.cumsum(needs_draws[:, active_rows].sum(axis=0)) * n_draws // BLOCK_SIZE
        for block in np.split(active_rows, np.flatnonzero(np.diff(block_indices)) + 1):
            block_positions, class_indices = np.nonzero(needs_draws[:, block].T)
            row_indices = block[block_positions]
            terms = log_weights[class_indices, span]
            for k in np.unique(class_indices).tolist():
                terms[class_indices == k] += compute_log_terms(stage, k, row_indices[class_indices == k])
            stage_log_sum, influence = compute_log_sum_and_ratios(terms)
            influence -= weight_ratios[class_indices]  # the estimate is a ratio of two sums
            earlier_log_sum = log_sum[class_indices, row_indices]
            log_sum[class_indices, row_indices] = np.logaddexp(earlier_log_sum, stage_log_sum)
            log_density[class_indices, row_indices] = (
                log_sum[class_indices, row_indices] - cumulative_log_weight[class_indices]
            )

            # An earlier stage that outweighs this one has an extreme draw, which the variance of this stage misses.
            earlier_fraction = np.exp(earlier_log_sum - log_sum[class_indices, row_indices])
            stage_error = np.sqrt(np.vecdot(influence, influence)) / n_draws
            error[class_indices, row_indices] = np.hypot(
                earlier_fraction * error[class_indices, row_indices], (1 - earlier_fraction) * stage_error
            )
            influence *= (error[class_indices, row_indices] / np.maximum(stage_error, 1e-100))[:, None]
            proba = np.exp(log_softmax(log_density[:, block] + log_pi[:, block]))
            probability_error[block] = compute_probability_mcse(proba, influence, block_positions, class_indices)

            is_row_unconverged = probability_error[block] > monte_carlo.probability_tolerance
            is_class_unconverged = proba * error[:, block] > monte_carlo.class_tolerance
            is_score_unconverged = precise[:, block] & (error[:, block] > monte_carlo.score_tolerance)
            needs_draws[:, block] &= (is_row_unconverged & is_class_unconverged) | is_score_unconverged
    estimate = Estimate(log_density, error, probability_error).add_error(_compute_tail_error(error), log_pi)
    return replace(estimate, probability_error=probability_error) if errors_cancel else estimate


def average_all_classes(
    compute_log_terms: Callable[[int, int, Array], Array],
    monte_carlo: MonteCarlo,
    log_weights: Array,
    log_pi: Array,
    n_rows: int,
    precise: bool | Array,
    errors_cancel: bool = False,
) -> Estimate:
    """Call `average_in_stages` for every row and class, without a closed-form approximation."""
    shape = (len(log_pi), n_rows)
    return average_in_stages(
        compute_log_terms,
        monte_carlo,
        log_weights=log_weights,
        approximation=np.zeros(shape),
        needs_draws=np.ones(shape, bool),
        precise=np.broadcast_to(precise, shape),
        log_pi=log_pi,
        errors_cancel=errors_cancel,
    )


def _compute_tail_error(error: Array) -> Array:
    """Return the error to add in quadrature for large terms that are absent from the sample of draws.

    An error e means that about 1 / e^2 draws dominate the average, and so few draws underestimate their variance.
    Against brute force and between seeds, the true error was about e (1 + 3 e).
    """
    return error * np.sqrt((1 + 3 * error) ** 2 - 1)

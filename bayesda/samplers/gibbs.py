"""The driver of the Gibbs sampler: warm up the chains, run them, and extend and thin them until they have mixed."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
from sklearn.utils import gen_batches

from bayesda.distributions.covariance_potential import CovariancePotential
from bayesda.kernels import hmc, horseshoe
from bayesda.kernels.augmentation import RowState
from bayesda.kernels.gibbs import Trace, run_chain
from bayesda.kernels.missing_values import MissingValueState
from bayesda.kernels.student_t import StudentTState
from bayesda.samplers.cholesky_hmc import initialize_covariances
from bayesda.samplers.diagnostics import (
    Diagnostics,
    SamplerRun,
    compute_diagnostics,
    compute_log_scale_series,
    compute_r_hat_limit,
)
from bayesda.utils.arrays import Array
from bayesda.utils.constants import TASK_COST
from bayesda.utils.progress import progress_bar
from bayesda.utils.threads import serial_blas, thread_map

# The step-size adaptation rate of each warm-up sweep. Chains start near the mode, so warm-up can be short. The rate
# decreases so that the step size converges.
_ADAPTATION_RATES: tuple[float, ...] = (0.5,) * 20 + (0.2,) * 20 + (0.06,) * 30
# In posterior sd. With few features, adaptation allows steps that diverge in the steep tail of a small variance.
_MAX_STEP_SIZE = 0.6
# Exceeds the recommended 400 by enough that the minimum of thousands of noisy estimates still reaches 400.
_TARGET_ESS = 700
# The ESS that suffices after the first round. Among many covariances, one would always miss the target by chance.
_SUFFICIENT_ESS = 550
# The maximum number of updates per draw, which bounds the time of a fit relative to its first round.
_MAX_UPDATE_COUNT = 16


@dataclass
class _Chain:
    """The state of one chain. `run_chain` documents the fields, and the `update_counts` that the methods take."""

    covariances: hmc.CovarianceState
    model: horseshoe.Model
    state: horseshoe.State
    rows: RowState | None
    missing_values: MissingValueState | None
    student_t: StudentTState | None
    rng: np.random.Generator

    def allocate_trace(self, *leading_shape: int) -> Trace:
        """Return a trace of zeros whose arrays start with the axes `leading_shape`."""
        group_count, p, _ = self.covariances.factors.shape
        shapes = [(group_count, p, p), (group_count, len(hmc.STAT_NAMES)), *(values.shape for values in self.state)]
        shapes.append((0, p) if self.rows is None else self.rows.means.shape)
        shapes.append((int(self.student_t is not None),))
        return Trace(*(np.zeros((*leading_shape, *shape)) for shape in shapes))

    def fill_trace(self, trace: Trace, update_counts: Array, adaptation_rate: float = 0.0) -> None:
        """Advance the chain, and overwrite `trace`, which has no chain axis, with its draws."""
        trace.sample_stats[:] = 0
        parameters = (self.covariances, self.model, self.state, horseshoe.allocate_scratch(self.model))
        latent_states = (self.rows, self.missing_values, self.student_t)
        run_chain(*parameters, *latent_states, update_counts, adaptation_rate, self.rng, trace)

    def adapt_step_sizes(self, update_counts: Array, adaptation_rates: tuple[float, ...]) -> None:
        """Make and discard one draw at each of the `adaptation_rates`."""
        for rate, equal_rates in groupby(adaptation_rates):
            self.fill_trace(self.allocate_trace(len(list(equal_rates))), update_counts, rate)

    def split_draws(self, draw_count: int, update_counts: Array) -> Iterator[slice]:
        """Split `draw_count` draws into batches that each cost about `TASK_COST`."""
        class_count, p = self.model.sample_means.shape
        draw_cost = (update_counts[:-1].sum() + update_counts[-1] * class_count) * (p + 10) ** 3
        if self.rows is not None:
            row_count, q = self.rows.values.shape
            draw_cost += update_counts[0] * row_count * (q + 10) ** 2
        return gen_batches(draw_count, max(int(TASK_COST / draw_cost), 1))


def build_normal_means_model(prior_means: Array, kappa_0: float) -> horseshoe.Model:
    """Return a model without directions, which is a normal prior on mu with the fixed `prior_means` (K, p).

    Each sweep over rows with latent variables writes the statistics of the means. Without such rows K is 0, because
    the covariance potential already includes the scatter of the means.
    """
    class_count, p = prior_means.shape
    global_scales, is_sampled = np.array([1.0, kappa_0**-0.5]), np.zeros(2, bool)
    return horseshoe.Model(
        prior_means, np.ones(class_count), np.zeros((0, p)), global_scales, is_sampled, 1.0, 1.0, 1.0
    )


def _initialize_horseshoe(model: horseshoe.Model, rng: np.random.Generator) -> horseshoe.State:
    """Return a state with each scale near the largest sample mean along its direction, which shortens warm-up."""
    class_count, p = model.sample_means.shape
    squared_norms = np.vecdot(model.directions, model.directions)
    magnitudes = np.abs(model.sample_means @ model.directions.T).max(axis=0, initial=0) / squared_norms
    return horseshoe.State(
        center=np.zeros(p),
        scales=np.maximum(magnitudes, model.prior_scales[horseshoe.SPARSE]) * rng.lognormal(size=len(magnitudes)),
        variances=np.ones((class_count, len(magnitudes))),
        class_centers=model.sample_means.copy(),
        global_scales=model.prior_scales * rng.lognormal(sigma=model.is_sampled),
    )


def _run_warm_up(chains: list[_Chain], update_counts: Array) -> None:
    """Adapt the step sizes of `chains`."""
    for batch in chains[0].split_draws(len(_ADAPTATION_RATES), update_counts):
        adapt = partial(_Chain.adapt_step_sizes, update_counts=update_counts, adaptation_rates=_ADAPTATION_RATES[batch])
        list(thread_map(adapt, chains))
    for chain in chains:
        chain.covariances.step_sizes[:] = np.minimum(chain.covariances.step_sizes, _MAX_STEP_SIZE)


def _run_round(
    chains: list[_Chain],
    trace: Trace,
    update_counts: Array,
    first_draw: int,
    advance_progress: Callable[[float], None],
    progress_fraction: float,
) -> None:
    """Fill `trace` (chain, draw, ...) from `first_draw` on, advancing the progress bar by `progress_fraction`."""
    draw_count = trace.factors.shape[1] - first_draw

    def run_batch(batch: slice, chain_index: int) -> None:
        batch_trace = Trace(*(values[chain_index, first_draw:][batch] for values in trace))
        chains[chain_index].fill_trace(batch_trace, update_counts)

    for batch in chains[0].split_draws(draw_count, update_counts):
        list(thread_map(partial(run_batch, batch), range(len(chains))))
        advance_progress(progress_fraction * (batch.stop - batch.start) / draw_count)


def _diagnose_blocks(trace: Trace) -> list[Diagnostics]:
    """Diagnose each covariance and then, as one block, whichever of the horseshoe, mu and nu are sampled."""
    blocks = [
        (compute_log_scale_series(trace.factors[:, :, g]), trace.sample_stats[:, :, g, hmc.DIVERGING])
        for g in range(trace.factors.shape[2])
    ]
    if trace.scales.size or trace.means.size:
        series = [np.log(trace.scales), np.log(trace.global_scales), trace.center] if trace.scales.size else []
        series.append(trace.means.reshape(*trace.means.shape[:2], -1))
        if np.ptp(trace.nu, axis=1).any():
            series.append(np.log(trace.nu))
        blocks.append((np.concatenate(series, axis=-1), np.zeros(1)))
    chain_count, chain_length = trace.factors.shape[:2]
    r_hat_limit = compute_r_hat_limit(chain_count, chain_length, sum(block[0].shape[-1] for block in blocks))
    return [compute_diagnostics(*block, r_hat_limit) for block in blocks]


def _choose_thinning(diagnostics: list[Diagnostics], update_counts: Array, *, has_latent_variables: bool) -> Array:
    """Return the factors (G + 1,) by which to multiply `update_counts`. They are all 1 if sampling should stop."""
    multipliers = np.ones_like(update_counts)
    is_extended = update_counts.max() > 1
    if is_extended and all(block.has_mixed and block.min_bulk_ess >= _SUFFICIENT_ESS for block in diagnostics):
        return multipliers
    for index, block in enumerate(diagnostics):
        multipliers[index] = max(np.ceil(_TARGET_ESS / max(block.min_bulk_ess, 1)), 1 if block.has_mixed else 2)
    if has_latent_variables:  # every block needs new draws of the latent variables
        multipliers[:] = multipliers.max()
    return np.minimum(multipliers, _MAX_UPDATE_COUNT // update_counts)


def sample_gibbs(
    potential: CovariancePotential,
    model: horseshoe.Model | None,
    n_chains: int,
    chain_length: int,
    seed: int,
    *,
    extend: bool,
    show_progress: bool,
    augmented: tuple[RowState, MissingValueState | None] | None = None,
    student_t_state: StudentTState | None = None,
) -> tuple[Trace, SamplerRun]:
    """Run the Gibbs sampler. Return the draws (S, ...), concatenated by chain, and their statistics and diagnostics.

    Parameters
    ----------
    potential, model
        The potential of the covariances, and the prior on the means. With a `model`, `potential` excludes the scatter
        of the means.
    extend
        Whether to continue with more updates per draw for each block of parameters that mixes slowly.
    augmented
        The initial state of the rows with latent variables, and of their missing cells if they have any. The scatter
        of `potential` then only initializes the chains.
    student_t_state
        The initial state of a Student-t likelihood. It requires every row to be in `augmented`.
    """
    model = model or build_normal_means_model(np.zeros((0, potential.n_features)), 1.0)
    rows, missing_values = augmented or (None, None)
    mode = potential.approximate_mode_factor()
    chains = [
        _Chain(
            initialize_covariances(potential, mode, rng),
            model._replace(sample_means=model.sample_means.copy(), error_variances=model.error_variances.copy()),
            _initialize_horseshoe(model, rng),
            *deepcopy((rows, missing_values, student_t_state)),
            rng,
        )
        for rng in np.random.default_rng(seed).spawn(n_chains)
    ]
    trace = chains[0].allocate_trace(n_chains, chain_length)
    update_counts = np.ones(potential.n_groups + 1, int)
    retained_count = 0
    progress_fraction = 0.5 if extend else 1.0  # each round leaves half of the remaining progress to later rounds
    with serial_blas(), progress_bar("Sampling", visible=show_progress) as advance_progress:
        _run_warm_up(chains, update_counts)
        while True:
            _run_round(chains, trace, update_counts, retained_count, advance_progress, progress_fraction)
            progress_fraction /= 2
            diagnostics = _diagnose_blocks(trace)
            multipliers = _choose_thinning(diagnostics, update_counts, has_latent_variables=rows is not None)
            if not extend or (thinning := multipliers.max()) < 2:
                break
            update_counts *= multipliers
            retained_count = chain_length // thinning
            for values in trace:
                values[:, :retained_count] = values[:, thinning - 1 :: thinning].copy()
    flat_trace = Trace(*(values.reshape(n_chains * chain_length, *values.shape[2:]) for values in trace))
    return flat_trace, SamplerRun(_combine_sample_stats(trace.sample_stats), Diagnostics.combine_blocks(diagnostics))


def _combine_sample_stats(sample_stats: Array) -> dict[str, Array]:
    """Reduce `sample_stats` (chain, draw, G, 6) over the conditionally independent covariances, whose energies add."""
    group_count = sample_stats.shape[2]
    totals = dict(zip(hmc.STAT_NAMES, np.moveaxis(sample_stats.sum(axis=2), -1, 0), strict=True))
    return totals | {
        "acceptance_rate": totals["acceptance_rate"] / group_count,
        "step_size": totals["step_size"] / group_count,
        "diverging": totals["diverging"] > 0,
        "n_steps": totals["n_steps"].astype(int),
    }

"""Convergence diagnostics with ArviZ's definitions and thresholds (Vehtari et al., 2021)."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy.special import chdtri, ndtri
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import gen_batches

from bayesda.distributions.gaussian import GaussianDraws
from bayesda.utils.arrays import Array
from bayesda.utils.constants import CACHE_BLOCK_SIZE, FALSE_ALARM_RATE
from bayesda.utils.messages import warn

# The thresholds of `az.diagnose`, which also reports any divergence.
MIN_ESS_PER_CHAIN, MAX_R_HAT = 100, 1.01
# The number of draws in each batch mean, and so the length of the shortest chain that can be diagnosed.
_BATCH_LENGTH = 8
# Each ESS is computed for one in this many quantities: those whose batch means vary most.
_SCREENING_RATIO = 16


@dataclass(frozen=True)
class Diagnostics:
    """The smallest bulk and tail ESS, the largest R-hat, the fraction of divergent draws, and the limits to meet."""

    min_bulk_ess: float
    min_tail_ess: float
    r_hat: float
    divergent_fraction: float
    ess_limit: float
    r_hat_limit: float

    @staticmethod
    def combine_blocks(blocks: list[Diagnostics]) -> Diagnostics:
        """Combine the diagnostics of several blocks of parameters, which have the same limits."""
        return replace(
            blocks[0],
            min_bulk_ess=min(block.min_bulk_ess for block in blocks),
            min_tail_ess=min(block.min_tail_ess for block in blocks),
            r_hat=max(block.r_hat for block in blocks),
            divergent_fraction=max(block.divergent_fraction for block in blocks),
        )

    @property
    def has_mixed(self) -> bool:
        """Return whether ESS and R-hat meet their limits."""
        return min(self.min_bulk_ess, self.min_tail_ess) >= self.ess_limit and self.r_hat <= self.r_hat_limit

    @property
    def has_converged(self) -> bool:
        """Return whether the chains have mixed and no draw is divergent."""
        return self.has_mixed and not self.divergent_fraction

    def __str__(self) -> str:
        return (
            f"smallest effective sample size {self.min_bulk_ess:,.0f}, largest R-hat {self.r_hat:.3f}, "
            f"{self.divergent_fraction:.1%} of draws divergent"
        )

    def warn_if_not_converged(self, advice: str) -> None:
        """Issue a ConvergenceWarning that ends with `advice`, if a diagnostic fails its limit."""
        if not self.has_converged:
            warn(
                "The sampler has not converged, so the results may be inaccurate. The smallest effective sample size "
                f"is {self.min_bulk_ess:.0f} in the bulk of the posterior and {self.min_tail_ess:.0f} in its tails "
                f"(at least {self.ess_limit:.0f} are required). The chains have R-hat {self.r_hat:.3f} (at most "
                f"{self.r_hat_limit:.3f} is allowed), with {self.divergent_fraction:.2%} of draws divergent (none is "
                f"allowed). {advice}",
                ConvergenceWarning,
            )


@dataclass(frozen=True)
class SamplerRun:
    """A sampler's statistics for ArviZ, each (chain, draw), and the convergence diagnostics of its chains."""

    sample_stats: dict[str, Array]
    diagnostics: Diagnostics


def compute_log_scale_series(factors: Array) -> Array:
    """Return the log variances and log|Sigma| / 2 of Cholesky `factors` (chain, draw, ..., p, p), as (chain, draw, m).

    These are the functions of Sigma that mix most slowly.
    """
    variances = np.einsum("...ij,...ij->...i", factors, factors)
    half_log_det = np.log(np.einsum("...jj->...j", factors)).sum(axis=-1, keepdims=True)
    return np.concatenate([np.log(variances), half_log_det], axis=-1).reshape(*factors.shape[:2], -1)


def extract_parameter_series(draws: GaussianDraws, chain_count: int) -> Array:
    """Return the distinct entries of Sigma and the means as (chain, draw, m), from `draws` concatenated by chain."""
    covariances = draws.compute_covariance()[..., *np.tril_indices(draws.factor.shape[-1])]
    shape = (chain_count, len(draws) // chain_count, -1)
    return np.concatenate([covariances.reshape(shape), draws.mean.reshape(shape)], axis=-1)


def compute_r_hat_limit(chain_count: int, chain_length: int, quantity_count: int) -> float:
    """Return `MAX_R_HAT` or, if it is larger, the maximum R-hat that `quantity_count` quantities reach by chance.

    For c half-chains of n independent draws, n (R-hat^2 - 1) + 1 is about chi-squared(c - 1) / (c - 1). Short chains
    of a large model therefore exceed `MAX_R_HAT` however well they mix.
    """
    df = 2 * chain_count - 1
    variance_ratio = chdtri(df, FALSE_ALARM_RATE / (2 * quantity_count)) / df
    return max(MAX_R_HAT, float(np.sqrt(1 + (variance_ratio - 1) / max(chain_length // 2, 1))))


def compute_diagnostics(series: Array, diverging: Array, r_hat_limit: float = MAX_R_HAT) -> Diagnostics:
    """Diagnose the draws `series` (chain, draw, m). Quantities that are constant are ignored, unless all are."""
    chain_count, chain_length, _ = series.shape
    divergent_fraction, ess_limit = float((diverging > 0).mean()), MIN_ESS_PER_CHAIN * chain_count
    series = np.ascontiguousarray(np.moveaxis(series, -1, 0))
    series = series[np.ptp(series, axis=(1, 2)) > 0]
    if chain_length < _BATCH_LENGTH or not len(series):
        return Diagnostics(0.0, 0.0, np.inf, divergent_fraction, ess_limit, r_hat_limit)
    blocks = gen_batches(len(series), max(CACHE_BLOCK_SIZE // series[0].size, 1))
    r_hats, batch_variances = np.concatenate([compute_rank_statistics(series[block]) for block in blocks], axis=-1)
    bulk_indices, tail_indices = np.argsort(-batch_variances)[:, : 1 + len(series) // _SCREENING_RATIO]
    bulk_ess, tail_ess = compute_bulk_ess(series[bulk_indices]), compute_tail_ess(series[tail_indices])
    return Diagnostics(
        float(bulk_ess.min()),
        float(tail_ess.min()),
        float(np.nanmax(r_hats)),
        divergent_fraction,
        ess_limit,
        r_hat_limit,
    )


def _split_chains(series: Array) -> Array:
    """Return the halves (m, 2 chain, draw // 2) of the chains in `series` (m, chain, draw)."""
    half_length = series.shape[-1] // 2
    return np.concatenate([series[..., :half_length], series[..., -half_length:]], axis=1, dtype=float)


def _normalize_ranks(series: Array) -> Array:
    """Return (2, m, 2 chain, draw // 2): the normal scores of the split `series`, and of its folded values."""
    from bayesda.kernels.array_operations import assign_rank_scores

    halves = _split_chains(series)
    values = halves.reshape(len(series), -1)
    scores = np.empty((2, *values.shape))
    assign_rank_scores(values, np.argsort(values), _tabulate_normal_scores(values.shape[1]), scores)
    return scores.reshape(2, *halves.shape)


def compute_rank_statistics(series: Array) -> Array:
    """Return (2, 2, m): the split R-hat, and the variance of batch means, for each of `series` (m, chain, draw).

    The second axis is rank-normalized draws, then folded draws. `az.rhat` is the larger of those two R-hats, but takes
    longer than a small fit, as does `az.ess`: see `python -m benchmarks.plumbing`.
    """
    scores = _normalize_ranks(series)
    half_length, draw_count = scores.shape[-1], scores[0, 0].size
    means = scores.mean(axis=-1)
    variances = np.maximum(np.vecdot(scores, scores) - half_length * means**2, 0) / (half_length - 1)
    with np.errstate(divide="ignore", invalid="ignore"):  # a chain that is stuck has no variance
        r_hats = np.sqrt(means.var(axis=-1, ddof=1) / variances.mean(axis=-1) + 1 - 1 / half_length)
    batches = scores.reshape(2, len(series), -1)[..., : draw_count - draw_count % _BATCH_LENGTH]
    batch_sums = batches.reshape(2, len(series), -1, _BATCH_LENGTH) @ np.ones(_BATCH_LENGTH)
    return np.stack([r_hats, batch_sums.var(axis=-1) / _BATCH_LENGTH**2])


def compute_bulk_ess(series: Array) -> Array:
    """Return the bulk ESS (m,) of `series` (m, chain, draw)."""
    return _compute_ess(_normalize_ranks(series)[0])


def compute_tail_ess(series: Array) -> Array:
    """Return the tail ESS (m,) of `series` (m, chain, draw), at the ends of ArviZ's default interval."""
    from arviz_base import rcParams

    tail_probability = (1 - rcParams["stats.ci_prob"]) / 2
    quantiles = np.quantile(series, [tail_probability, 1 - tail_probability], axis=(1, 2), keepdims=True)
    return _compute_ess(_split_chains(series) <= quantiles).min(axis=0)


def _compute_ess(halves: Array) -> Array:
    """Return the ESS (...) of `halves` (..., chain, draw), by Geyer's initial monotone sequence estimator."""
    length, draw_count = halves.shape[-1], halves.shape[-2] * halves.shape[-1]
    means = halves.mean(axis=-1, keepdims=True)
    spectra = np.fft.rfft(halves - means, 2 * length)
    autocovariances = np.fft.irfft((spectra.real**2 + spectra.imag**2).mean(axis=-2))[..., :length] / length
    variances = autocovariances[..., :1] + means.var(axis=-2, ddof=1)
    is_constant = variances[..., 0] == 0
    variances[is_constant] = 1
    correlations = 1 - (autocovariances[..., :1] * length / (length - 1) - autocovariances) / variances
    correlations[..., 0] = 1
    pairs = correlations[..., : (length - 1) // 2 * 2].reshape(*is_constant.shape, -1, 2)
    pair_sums = pairs.sum(axis=-1)
    pair_sums[..., -1] = 0  # ends the sequence at the latest
    last_pairs = np.take_along_axis(pairs, np.argmax(pair_sums <= 0, axis=-1)[..., None, None], axis=-2)[..., 0, :]
    time = 2 * np.minimum.accumulate(pair_sums, axis=-1).clip(0).sum(axis=-1) - 1 + last_pairs[..., 0].clip(0)
    return np.where(is_constant, draw_count, draw_count / np.maximum(time, 1 / np.log10(draw_count)))


@lru_cache(maxsize=1)
def _tabulate_normal_scores(draw_count: int) -> Array:
    """Return Blom's normal scores of the ranks 1, 1.5, 2, ..., `draw_count`."""
    return ndtri((np.arange(2, 2 * draw_count + 1) / 2 - 3 / 8) / (draw_count + 1 / 4))

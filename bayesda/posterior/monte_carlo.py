"""The number of posterior draws, their random seed, and the tolerances of averages over them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesda.utils.arrays import Array


@dataclass(frozen=True, kw_only=True)
class MonteCarlo:
    """The number of posterior draws, and their allocation to each computation. The values are saved with a model.

    Attributes
    ----------
    seed
        The seed of every random stream of the fit.
    probability_tolerance
        A row gets no more draws once its probabilities have this standard error, which affects only the third digit.
    class_tolerance
        A class gets no more draws once its error changes its probability by less than this.
    score_tolerance
        The target standard error, in nats, of a log density that is requested as `precise`.
    first_stage_draw_count
        The number of draws in the first stage, which is enough to estimate an error.
    min_last_stage_fraction
        The minimum fraction of all draws in the last stage.
    max_log_joint_deficit
        A class whose approximate log joint density is this far below the maximum gets no draws. Its probability is
        below 0.0004.
    search_width, search_max_widths, search_tolerance, scale_search_steps
        The settings of the search for the affine map of each row, which also gives that approximation: see
        `kernels.importance_sampling.SearchSettings`. Any map gives an unbiased estimate, so the search can be coarse.
    interval_draws, typicality_draws, left_out_draws
        The number of draws for intervals, typicality and leave-one-out. They give errors of about 0.01 in a tail area
        or probability. The last two also limit the draws from which the moment-matched Student t is computed.
    fallback_variance
        The variance of the log density over draws at which an approximation fully replaces the simple average, for a
        row that is incomplete or a model whose sampler imputed training values: see `predictive/distant_rows.py`.
    min_concentrated_rows
        The minimum number of rows per class, and per feature of each covariance, for a concentrated posterior.
    max_shared_variance, max_per_class_variance
        Under a concentrated posterior, a row gets no draws if the variance of its log density is below this, for a
        shared covariance and for per-class covariances respectively. A moment-matched Student t is then within
        tolerance.
    """

    n_chains: int
    chain_length: int
    seed: int
    probability_tolerance: float = 0.003
    class_tolerance: float = 0.0003
    score_tolerance: float = 0.02
    first_stage_draw_count: int = 64
    min_last_stage_fraction: float = 0.3
    max_log_joint_deficit: float = 8.0
    search_width: float = 0.15
    search_max_widths: float = 4.0
    search_tolerance: float = 0.1
    scale_search_steps: int = 9
    interval_draws: int = 1000
    typicality_draws: int = 200
    left_out_draws: int = 2000
    fallback_variance: float = 8.0
    min_concentrated_rows: float = 30.0
    max_shared_variance: float = 1.0
    max_per_class_variance: float = 0.3

    @property
    def n_draws(self) -> int:
        """S: the number of draws over all chains."""
        return self.n_chains * self.chain_length

    @cached_property
    def order(self) -> Array:
        """A golden-ratio permutation of the draw indices, in which every prefix is evenly spaced along the chains."""
        return np.argsort(np.arange(self.n_draws) * ((5**0.5 - 1) / 2) % 1, kind="stable")

    @cached_property
    def stages(self) -> list[slice]:
        """Consecutive slices of `order`, each about as large as all earlier slices together."""
        edges = [0]
        max_edge = (1 - self.min_last_stage_fraction) * self.n_draws
        while (edge := max(self.first_stage_draw_count, 2 * edges[-1])) <= max_edge:
            edges.append(edge)
        return [slice(start, stop) for start, stop in zip(edges, [*edges[1:], self.n_draws], strict=True)]

    def select_interval_draws(self, max_draw_count: int) -> Array:
        """Return the draw indices for an interval: all of them, since a few draws dominate for a distant row.

        A `max_draw_count` below `interval_draws`, as for a plot, limits the count.
        """
        return self.order if max_draw_count >= self.interval_draws else self.order[:max_draw_count]

    def make_rng(self, purpose: str) -> np.random.Generator:
        """Return a new random generator whose stream is determined by `seed` and `purpose`."""
        return np.random.default_rng([self.seed, *purpose.encode()])

    def compute_standard_error(self, series: Array) -> Array:
        """Return the standard error of the mean of `series` (..., S) over all draws, by batch means."""
        batch_length = max(int(self.n_draws**0.5) // 2, 1)
        batches = series[..., : self.n_draws // batch_length * batch_length].reshape(
            *series.shape[:-1], -1, batch_length
        )
        return batches.mean(axis=-1).std(axis=-1) * np.sqrt(batch_length / self.n_draws)

    def compute_thinned_length(self, draw_count: int) -> int:
        """Return the chain length that gives `draw_count` draws in total, or the full length if that is shorter."""
        return min(-(-draw_count // self.n_chains), self.chain_length)

    def get_thinned_indices(self, chain_length: int) -> Array:
        """Return the indices of `chain_length` evenly spaced draws in each chain."""
        starts = np.arange(self.n_chains)[:, None] * self.chain_length
        return (starts + np.arange(chain_length) * self.chain_length // chain_length).ravel()

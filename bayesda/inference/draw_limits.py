"""The default number of draws, and the size limits of the samplers."""

import numpy as np

from bayesda.inference.config import FitConfig
from bayesda.plan import MAX_SAMPLED_FEATURES
from bayesda.posterior.base import MAX_DRAW_BYTES, validate_draw_memory
from bayesda.utils.constants import DEFAULT_CHAIN_LENGTH, MIN_INTERVAL_DRAW_COUNT

USE_CLOSED_FORM = "Use BayesianRDA or covariance_prior=InverseWishart(), which need no sampling."

# A chain has PyMC's default 1,000 draws if its covariance draws total at most this many entries. Four chains of
# fewer than 250 draws could not reach an adequate ESS.
_MAX_ENTRIES_PER_CHAIN, MIN_MCMC_CHAIN_LENGTH = 1e6, 250
# Exact draws are independent, so the same budget for the entries of the means may reduce a chain to this length.
_MIN_WIDE_CHAIN_LENGTH = 125
# Generating exact draws needs this multiple of their size in memory.
_PEAK_MEMORY_FACTOR = 4


def compute_chain_length(config: FitConfig, n_classes: int, n_axes: int, n_features: int) -> int:
    """Return the number of draws per chain. Large models get fewer, to bound memory use and prediction time."""
    if config.draws:
        return config.draws
    entries_per_draw = (1 if config.shared else n_classes) * n_axes**2
    length = int(np.clip(_MAX_ENTRIES_PER_CHAIN / entries_per_draw, MIN_MCMC_CHAIN_LENGTH, DEFAULT_CHAIN_LENGTH))
    if config.is_sampled:
        return length
    length = min(length, max(int(_MAX_ENTRIES_PER_CHAIN / (n_classes * n_features)), _MIN_WIDE_CHAIN_LENGTH))
    max_length_in_memory = MAX_DRAW_BYTES // (_PEAK_MEMORY_FACTOR * 8 * config.chains * entries_per_draw)
    return max(-(-MIN_INTERVAL_DRAW_COUNT // config.chains), min(length, max_length_in_memory))


def validate_sampler_limits(config: FitConfig, n_features: int, n_classes: int) -> None:
    """Raise ValueError if the model needs a sampler and exceeds its limit on features or on memory."""
    if not (config.is_sampled and n_features):
        return
    if n_features > MAX_SAMPLED_FEATURES:
        raise ValueError(
            (
                f"X has {n_features} features, but a model that needs sampling (with LKJ, Horseshoe, StudentT or "
                f"sampler='nuts') is limited to {MAX_SAMPLED_FEATURES}. "
            )
            + (USE_CLOSED_FORM if config.likelihood is None else "Use BayesianRDA, which also models heavy tails.")
        )
    n_draws = config.chains * compute_chain_length(config, n_classes, n_features, n_features)
    validate_draw_memory(n_draws, 1 if config.shared else n_classes, n_features, USE_CLOSED_FORM)

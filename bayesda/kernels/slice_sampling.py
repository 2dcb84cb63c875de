"""A univariate slice sampler that needs no tuning (Neal, 2003)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

from bayesda.utils.constants import MAX_ITERATIONS


@njit(inline="always")  # numba cannot cache a kernel that passes a function to another at run time
def draw_slice_step(
    compute_potential: Callable[..., float],
    state: Any,
    coordinate: int,
    potential: float,
    low: float,
    high: float,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Draw a step along `coordinate` by shrinking the interval from `low` to `high`. Return it and its potential.

    `compute_potential(state, coordinate, step)` is the negative log density after a step, up to a constant, and
    `potential` is its value at 0. The interval must be the whole support, or have a uniformly random offset.
    """
    threshold = potential + rng.standard_exponential()
    accepted_step = 0.0
    for _ in range(MAX_ITERATIONS):
        step = low + (high - low) * rng.random()
        proposal_potential = compute_potential(state, coordinate, step)
        if proposal_potential < threshold:
            accepted_step, potential = step, proposal_potential
            break
        low, high = (step, high) if step < 0 else (low, step)
    return accepted_step, potential

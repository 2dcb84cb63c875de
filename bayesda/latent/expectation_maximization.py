"""The interface of a latent variable, and the EM loop that fits one (Dempster, Laird and Rubin, 1977)."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

from bayesda.dataset.passes import Dataset
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import Statistics
from bayesda.utils.constants import MAX_ITERATIONS
from bayesda.utils.threads import serial_blas

# The iteration limit for a dataset that is not in memory, where EM starts from its fit to a subsample.
MAX_DATASET_PASSES = 8


@dataclass(frozen=True)
class LatentVariable(ABC):
    """A state of EM for one kind of latent variable. `statistics` estimates the complete-data statistics.

    The first state is initialized from rows in memory, with `has_converged` set if no iteration is needed.
    """

    statistics: Statistics
    _: KW_ONLY
    max_iterations: int = MAX_ITERATIONS
    has_converged: bool = False

    @abstractmethod
    def compute_expected_statistics(self, rows: Rows) -> Statistics:
        """Run the E step on one batch. Batches may run concurrently, or in other processes."""

    @abstractmethod
    def update_state(self, expected: Statistics) -> LatentVariable:
        """Run the M step on the merged `expected` statistics of all batches, and test for convergence."""

    @abstractmethod
    def extend_to_dataset(self, subsample: Rows, template: Statistics) -> LatentVariable:
        """Convert this fit to `subsample` into the first state for a dataset with the first-pass `template`."""


def run_em(state: LatentVariable, batches: Rows | Dataset) -> LatentVariable:
    """Iterate from `state` until convergence or its iteration limit. `Rows` are a single batch."""
    with serial_blas():
        for _ in range(state.max_iterations):
            if state.has_converged:
                break
            state = state.update_state(batches.reduce_batches(state.compute_expected_statistics))
    return state

"""Shapley values as a linear map: each of m players' marginal contribution, averaged over permutations."""

from dataclasses import dataclass

import numpy as np
from scipy.special import comb

from bayesda.utils.arrays import Array

# All subsets are scored if there are at most this many. Otherwise about this many come from balanced permutations.
_TARGET_SUBSET_COUNT = 2**10


@dataclass(frozen=True)
class ShapleyDesign:
    """The `subsets` (s, m) to score, and the `weights` (m, s) that map their scores to Shapley values."""

    subsets: Array
    weights: Array

    @classmethod
    def from_player_count(cls, m: int) -> ShapleyDesign:
        """Build the design for `m` players, exact if 2^m <= `_TARGET_SUBSET_COUNT`.

        In either case, the values sum to the score of the full set minus that of the empty set.
        """
        return cls._enumerate_subsets(m) if 2**m <= _TARGET_SUBSET_COUNT else cls._sample_permutations(m)

    @classmethod
    def _enumerate_subsets(cls, m: int) -> ShapleyDesign:
        subsets = (np.arange(2**m)[:, None] >> np.arange(m)) % 2 == 1
        n_others = subsets.sum(axis=1) - subsets.T
        return cls(subsets, np.where(subsets.T, 1, -1) / (m * comb(m - 1, n_others)))

    @classmethod
    def _sample_permutations(cls, m: int) -> ShapleyDesign:
        """Build an approximate design from the rows of random Latin squares and their reversals.

        A contribution depends mostly on the player's position, and a Latin square has each player once in each
        position.
        """
        rng = np.random.default_rng(m)
        n_squares = -(-_TARGET_SUBSET_COUNT // (2 * m * m))
        squares = [rng.permutation(m)[(rng.permutation(m) + np.arange(m)[:, None]) % m] for _ in range(n_squares)]
        permutations = np.vstack([*squares, *(square[:, ::-1] for square in squares)])
        prefix_masks = np.argsort(permutations)[:, None] < np.arange(m + 1)[:, None]
        subsets, subset_indices = np.unique(prefix_masks.reshape(-1, m), axis=0, return_inverse=True)
        subset_indices = subset_indices.reshape(len(permutations), m + 1)
        weights = np.zeros((m, len(subsets)))
        np.add.at(weights, (permutations, subset_indices[:, 1:]), 1 / len(permutations))
        np.add.at(weights, (permutations, subset_indices[:, :-1]), -1 / len(permutations))
        return cls(subsets, weights)

"""The zero-mean errors that a posterior of the class means omits by treating estimated prior centers as known."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from bayesda.statistics.feature_space import FeatureSpace
from bayesda.utils.arrays import Array


class CenterError(ABC):
    """One independent term of the error."""

    @abstractmethod
    def draw(self, n_draws: int, rng: np.random.Generator) -> Array:
        """Draw errors (S, K, q) in the working space."""

    def draw_features(self, n_draws: int, space: FeatureSpace, rng: np.random.Generator) -> Array:
        """Draw errors (S, K, p) of the standardized features."""
        return space.to_features(self.draw(n_draws, rng))


@dataclass(frozen=True)
class MatrixNormalError(CenterError):
    """The error class_factor Z axis_factor, with shapes (K, L), (L, q) and (q, q), for a standard normal Z.

    `null_sd` (p,) is the sd of each feature outside the working space of wide data, at a unit `class_factor`.
    """

    class_factor: Array
    axis_factor: Array
    null_sd: Array

    def _draw_class_noise(self, n_draws: int, size: int, rng: np.random.Generator) -> Array:
        return self.class_factor @ rng.standard_normal((n_draws, self.class_factor.shape[1], size))

    def draw(self, n_draws: int, rng: np.random.Generator) -> Array:
        return np.tensordot(self._draw_class_noise(n_draws, len(self.axis_factor), rng), self.axis_factor, 1)

    def draw_features(self, n_draws: int, space: FeatureSpace, rng: np.random.Generator) -> Array:
        errors = super().draw_features(n_draws, space, rng)
        if self.null_sd.any():
            errors += self._draw_class_noise(n_draws, len(self.null_sd), rng) * self.null_sd
        return errors


@dataclass(frozen=True, kw_only=True)
class SpikeAndSlabError(CenterError):
    """The error of m features that are either shrunk or not. Only files of format versions 4 to 7 create it.

    Attributes
    ----------
    axes, probabilities
        (m, q) and (m,): the features in the working space, and the probability that each is not shrunk.
    shifts, sd
        (K, m) and (K,): the difference in mean between the two cases, and the additional sd of an unshrunk feature.
    """

    axes: Array
    probabilities: Array
    shifts: Array
    sd: Array

    def draw(self, n_draws: int, rng: np.random.Generator) -> Array:
        is_included = rng.random((n_draws, 1, len(self.axes))) < self.probabilities
        noise = self.sd[:, None] * rng.standard_normal((n_draws, *self.shifts.shape))
        return ((is_included - self.probabilities) * self.shifts + is_included * noise) @ self.axes

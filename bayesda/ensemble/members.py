"""The member models of the BayesianRDA mixture, and their scoring of rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Protocol

import numpy as np

from bayesda.distributions.gaussian import GaussianDraws
from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart
from bayesda.ensemble.yeo_johnson import YeoJohnson
from bayesda.statistics.feature_space import FeatureSpace
from bayesda.statistics.marginalization import IncompleteRows, WorkingRows, restore_nan, wrap_missing_values
from bayesda.utils.arrays import Array

# With more axes, BLAS is faster, and members with the same scatter save more by sharing its rotation.
_MAX_COMPILED_AXES = 64


@dataclass(frozen=True)
class PowerTransform:
    """A Yeo-Johnson transform of the working space, and the space in which its results are standardized."""

    transform: YeoJohnson
    space: FeatureSpace

    def apply(self, z: WorkingRows) -> WorkingRows:
        """Transform and standardize the rows `z` (n, q)."""
        values = self.transform.transform(restore_nan(z), self.space.center, self.space.scale)
        return wrap_missing_values(values) if isinstance(z, IncompleteRows) else values


class MemberPredictive(Protocol):
    """The class densities of an ensemble member, over the numeric features."""

    @property
    def covariance_count(self) -> int:
        """The number of covariance matrices in one draw."""

    @property
    def shrinkage_fraction(self) -> float:
        """The weight of the prior in the covariances, from 0 to 1."""

    @property
    def tail_df(self) -> float | None:
        """The degrees of freedom of heavy-tailed densities; otherwise None."""

    def compute_log_density(self, z: WorkingRows) -> Array:
        """Return log p(z | k), (K, n), with missing values marginalized."""

    def draw_parameters(self, draw_count: int, rng: np.random.Generator) -> GaussianDraws:
        """Draw means and covariances whose spread is the error of the member's estimates."""

    def compute_draw_scores(
        self, z: WorkingRows, draws: GaussianDraws, scores: Array, inverse_temperature: float
    ) -> Array:
        """Return `scores` (K, n) plus the deviation (K, n, S) of the tempered log density under each of `draws`."""


@dataclass(frozen=True)
class ConjugateMemberPredictive:
    """A `MemberPredictive`: the Student t of `distribution`, with its degrees of freedom replaced by any `tail_df`.

    The prior on the means, the temperature and the tails all shrink the scores, so posterior draws would understate
    their error. The draws use the class `counts` (K,) to reproduce it. `counts` is None in older saved files.
    """

    distribution: NormalInverseWishart
    tail_df: float | None
    counts: Array | None

    @property
    def covariance_count(self) -> int:
        return self.distribution.n_groups

    @property
    def shrinkage_fraction(self) -> float:
        return self.distribution.shrinkage[0] / (self.distribution.shrinkage[0] + self.distribution.n_obs.mean())

    def compute_log_density(self, z: WorkingRows) -> Array:
        return self.distribution.compute_row_predictive(z).compute_log_density(self.tail_df)

    def draw_parameters(self, draw_count: int, rng: np.random.Generator) -> GaussianDraws:
        """Draw means with the sampling variance Sigma / n_k, plus the squared bias of shrinking them.

        The bias is B xbar_k, where B = (K - 1) p / sum_k n_k |xbar_k|^2 is the James-Stein estimate of the fraction of
        noise in the sample means. It matters if few classes or features differ, and vanishes as the counts grow.
        """
        distribution = self.distribution
        if self.counts is None:
            return distribution.draw(draw_count, rng)
        draws = replace(distribution, kappa=self.counts).draw(draw_count, rng)
        sample_means = distribution.location * (distribution.kappa / self.counts)[:, None]
        noise_squares = (len(self.counts) - 1) * distribution.n_features
        noise_fraction = noise_squares / max(float(self.counts @ (sample_means**2).sum(axis=1)), noise_squares, 1)
        bias = noise_fraction * sample_means * rng.standard_normal((draw_count, len(self.counts), 1))
        return replace(draws, mean=draws.mean + bias)

    def compute_draw_scores(
        self, z: WorkingRows, draws: GaussianDraws, scores: Array, inverse_temperature: float
    ) -> Array:
        tail_df = self.tail_df
        if self.counts is not None:
            # Shrinking an estimate by t < 1 multiplies its posterior sd by sqrt(t), and heavy tails do not reduce it.
            inverse_temperature, tail_df = max(inverse_temperature, inverse_temperature**0.5), None
        student_t = self.distribution.compute_predictive(tail_df).calibrate(inverse_temperature, np.zeros(1))
        return self.distribution.draw_scores_about(scores, student_t, draws, z)


@dataclass(frozen=True, kw_only=True)
class Member[P: MemberPredictive = MemberPredictive]:
    """One model of the ensemble. Its probabilities are softmax(inverse_temperature log density + terms + intercept).

    Attributes
    ----------
    is_transformed        Whether `predictive` takes the power-transformed features.
    term_weights
        (J,): the weights of the terms in `ScoreTerms`.
    intercept
        (K,). It includes the log class proportions of the training population.
    pooling
        The weight of the scatter of the other classes.
    """

    weight: float
    predictive: P
    is_transformed: bool
    inverse_temperature: float
    term_weights: Array
    intercept: Array
    pooling: float

    def calibrate_scores(self, log_density: Array) -> Array:
        """Apply `inverse_temperature` and `intercept` to `log_density` (K, n)."""
        return self.inverse_temperature * log_density + self.intercept[:, None]


@dataclass(frozen=True)
class MemberBatch[P: MemberPredictive]:
    """Adjacent members that take the same features."""

    members: list[Member[P]]

    def write_scores(self, z: WorkingRows, scores: Array) -> None:
        """Write the calibrated scores of the members to `scores` (members, K, n)."""
        for index, member in enumerate(self.members):
            scores[index] = member.calibrate_scores(member.predictive.compute_log_density(z))


class ConjugateBatch(MemberBatch[ConjugateMemberPredictive]):
    """A batch that uses a compiled kernel, or else one rotation for all members with the same scatter."""

    @cached_property
    def _kernel_arguments(self) -> tuple[Array, ...]:
        """The arrays for `kernels.ensemble_scores.write_scores`, with an entry per member and class."""
        from bayesda.kernels.ensemble_scores import UNROLL_STRIDE

        whiteners: list[Array] = []
        groups, centers, coefficients = [], [], []
        for member in self.members:
            distribution, tail_df = member.predictive.distribution, member.predictive.tail_df
            student_t = distribution.compute_predictive(tail_df).calibrate(member.inverse_temperature, member.intercept)
            class_count, q = distribution.location.shape
            whitener, padding = distribution.compute_triangular_whitener(), (0, -q % UNROLL_STRIDE)
            groups.append(len(whiteners) + np.arange(class_count) % distribution.n_groups)
            centers.append(np.pad(np.matvec(whitener, distribution.location), ((0, 0), padding)))
            coefficients.append(np.c_[student_t.log_constant, student_t.exponent, student_t.rate])
            whiteners += list(np.pad(whitener, ((0, 0), padding, padding)))
        return np.array(whiteners), np.concatenate(groups), np.vstack(centers), np.vstack(coefficients)

    def write_scores(self, z: WorkingRows, scores: Array) -> None:
        from bayesda.kernels.ensemble_scores import write_scores

        if not isinstance(z, IncompleteRows) and z.shape[1] <= _MAX_COMPILED_AXES:
            write_scores(np.require(z.T, float, ("C", "W")), *self._kernel_arguments, scores.reshape(-1, len(z)))
            return
        outputs = iter(scores)
        for _, group in groupby(self.members, lambda member: id(member.predictive.distribution.axes)):
            members = list(group)
            shrinkages = np.stack([member.predictive.distribution.shrinkage for member in members])
            row_predictives = members[0].predictive.distribution.replace_shrinkage(shrinkages).compute_row_predictive(z)
            for index, member in enumerate(members):
                log_density = row_predictives.select_shrinkage(index).compute_log_density(member.predictive.tail_df)
                next(outputs)[:] = member.calibrate_scores(log_density)


def group_members(members: tuple[Member[Any], ...]) -> list[MemberBatch[Any]]:
    """Split `members` into batches, keeping their order."""
    groups = groupby(
        members, lambda member: (member.is_transformed, type(member.predictive) is ConjugateMemberPredictive)
    )
    return [(ConjugateBatch if is_conjugate else MemberBatch)(list(group)) for (_, is_conjugate), group in groups]

"""The distribution P(u | k) of the levels of J categorical features in each class.

Each feature is categorical, with Dirichlet probabilities p_k. Features are scored in turn, the most informative first,
and each only for what the earlier ones do not predict. Let r_k be the residual of its indicator columns, in a
within-class regression on the earlier features, and q_k the probabilities that this regression alone gives class k.
With D and R the covariances of the indicators and of the residual, the feature adds to the score of class k

    beta_k' r_k + beta_k' (p_k - q_k) KL(p_k, q_k) / (KL(p_k, q_k) + KL(q_k, p_k)),     beta_k = R^-1 D logit(p_k : q_k)

where logit(p : q) has the log odds ratios against the reference level. This is exactly log p_k(u) for independent
features, and 0 for a feature that depends on the class only through an earlier one. For small effects it is the
classical linear discriminant of the indicators. A row with missing levels gets this rule for its observed features.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import chdtrc, chdtri
from sklearn.utils import gen_batches

from bayesda.statistics.feature_layout import FeatureLayout
from bayesda.utils.arrays import Array
from bayesda.utils.constants import BLOCK_SIZE, CONVERGENCE_TOLERANCE, JEFFREYS_PSEUDOCOUNT


@dataclass(frozen=True)
class LevelCoding:
    """The levels of J features: one for each of m indicator columns, and then the J reference levels.

    `feature_indices` (m,) has each indicator's feature, in increasing order.
    """

    feature_indices: Array

    @classmethod
    def from_layout(cls, layout: FeatureLayout) -> LevelCoding:
        """Return the coding of the indicator columns of `layout`."""
        return cls(np.unique(layout.category_indices[layout.indicator_indices], return_inverse=True)[1])

    @cached_property
    def membership(self) -> Array:
        """The 0/1 matrix (m + J, J) of the feature of each level."""
        identity = np.eye(self.feature_indices[-1] + 1)
        return np.vstack([identity[self.feature_indices], identity])

    @cached_property
    def is_same_feature(self) -> Array:
        """The mask (m, m) of the pairs of indicator columns that belong to one feature."""
        return self.feature_indices[:, None] == self.feature_indices

    def append_reference_levels(self, indicators: Array) -> Array:
        """Extend indicators or proportions (..., m) to all levels (..., m + J)."""
        return np.concatenate([indicators, 1 - indicators @ self.membership[: indicators.shape[-1]]], axis=-1)

    def sum_within_features(self, values: Array) -> Array:
        """Replace each of `values` (..., m + J) by the sum over the levels of its feature."""
        return values @ self.membership @ self.membership.T

    def normalize(self, weights: Array) -> Array:
        """Scale `weights` (..., m + J) to sum to 1 within each feature."""
        return weights / self.sum_within_features(weights)

    def subtract_reference_levels(self, values: Array) -> Array:
        """Return the differences (..., m) of `values` (..., m + J) from those of the reference levels."""
        m = len(self.feature_indices)
        return values[..., :m] - values[..., m + self.feature_indices]


@dataclass(frozen=True, kw_only=True)
class LevelDistribution:
    """The posterior of the level probabilities, and the dependence between the features.

    Attributes
    ----------
    prior_counts, counts
        (K, m + J): the Dirichlet prior, and the training counts.
    trend_error
        (K, m + J): the change in each log probability for one standard error of an ordered feature's estimated trend.
    covariance
        (m, m): the within-class covariance of the 0/1 indicator columns.
    scoring_order
        (m,): the indices of the indicator columns, in the order in which their features are scored.
    """

    coding: LevelCoding
    prior_counts: Array
    counts: Array
    trend_error: Array
    covariance: Array
    scoring_order: Array

    @cached_property
    def probabilities(self) -> Array:
        """The posterior mean (K, m + J) of the level probabilities."""
        return self.coding.normalize(self.prior_counts + self.counts)

    @cached_property
    def log_odds(self) -> Array:
        """The log odds (K, m) of `probabilities` against the reference levels."""
        return self.coding.subtract_reference_levels(np.log(self.probabilities))

    def draw_log_odds(self, draw_count: int, rng: np.random.Generator, *, prior: bool = False) -> Array:
        """Draw log odds (S, K, m) from the prior, or from the posterior with the error of the estimated trends."""
        concentration = self.prior_counts if prior else self.prior_counts + self.counts
        shape = (draw_count, *concentration.shape)
        # Gamma(a) = Gamma(a + 1) U^(1 / a), whose log does not underflow for a small a.
        log_weights = np.log(rng.gamma(concentration + 1, size=shape)) - rng.exponential(size=shape) / concentration
        if not prior:
            membership = self.coding.membership
            log_weights += self.trend_error * (rng.standard_normal((*shape[:2], membership.shape[1])) @ membership.T)
        return self.coding.subtract_reference_levels(log_weights)

    def _compute_linear_rules(self, is_observed: Array) -> tuple[Array, Array]:
        """Return the slopes (U, K, m) and intercepts (U, K) of log P(u | k) for U masks `is_observed` (U, m)."""
        coding, order, m = self.coding, self.scoring_order, len(self.covariance)
        probabilities, inverse_order = self.probabilities, np.argsort(order)
        pooled = coding.normalize((self.prior_counts + self.counts).sum(axis=0))
        covariance = np.where(is_observed[:, :, None] & is_observed[:, None], self.covariance, np.eye(m))
        factor = np.linalg.cholesky(covariance[:, order[:, None], order])[:, inverse_order[:, None], inverse_order]
        whitener, residual_factor = np.linalg.inv(factor), factor * coding.is_same_feature

        offsets = (probabilities - pooled)[:, :m] * is_observed[:, None]
        predicted = coding.append_reference_levels(probabilities[:, :m] - offsets @ whitener.mT @ residual_factor.mT)
        # A linear prediction can be negative. Below the smallest class probability it decays as a hyperbola instead.
        smallest = probabilities.min(axis=0)
        predicted = coding.normalize(np.maximum(predicted, smallest**2 / (2 * smallest - predicted.clip(max=smallest))))
        log_ratios = np.log(probabilities / predicted)
        working_effects = coding.subtract_reference_levels(log_ratios) @ (self.covariance * coding.is_same_feature)
        residual_whitener = whitener * coding.is_same_feature
        whitened_effects = working_effects @ residual_whitener.mT

        differences = probabilities - predicted
        divergences = (whitened_effects @ residual_whitener * differences[..., :m]) @ coding.membership[:m]
        fractions = (probabilities * log_ratios @ coding.membership) / (
            differences * log_ratios @ coding.membership + np.finfo(float).eps
        )
        slopes = whitened_effects @ whitener
        intercepts = np.vecdot(divergences, fractions) - np.vecdot(slopes, probabilities[:, :m])
        is_feature_observed = is_observed @ coding.membership[:m] > 0
        return (
            slopes + coding.subtract_reference_levels(np.log(pooled)),
            intercepts + (is_feature_observed @ np.log(pooled[m:]))[:, None],
        )

    @cached_property
    def _complete_row_rule(self) -> tuple[Array, Array]:
        return self._compute_linear_rules(np.ones((1, len(self.covariance)), bool))

    def compute_log_probability(self, indicators: Array) -> Array:
        """Return log P(u | k), (K, n), for the 0/1 `indicators` (n, m), which have NaN for a missing level."""
        is_observed, zero_filled = ~np.isnan(indicators), np.nan_to_num(indicators)
        slopes, intercepts = self._complete_row_rule
        log_probability = zero_filled @ slopes[0].T + intercepts
        incomplete_indices = np.flatnonzero(~is_observed.all(axis=1))
        if not len(incomplete_indices):
            return log_probability.T
        # Sorting puts equal patterns in one batch, where their rule is computed once.
        keys = np.packbits(is_observed[incomplete_indices], axis=1).T
        order = np.lexsort(keys)
        starts = np.flatnonzero(np.r_[True, np.diff(keys[:, order]).any(axis=0), True])
        row_indices = incomplete_indices[order]
        for batch in gen_batches(len(starts) - 1, max(BLOCK_SIZE // self.covariance.size, 1)):
            slopes, intercepts = self._compute_linear_rules(is_observed[row_indices[starts[batch]]])
            rows = row_indices[starts[batch.start] : starts[batch.stop]]
            patterns = np.repeat(np.arange(len(slopes)), np.diff(starts)[batch])
            log_probability[rows] = np.matvec(slopes[patterns], zero_filled[rows]) + intercepts[patterns]
        return log_probability.T

    def compute_tail_probability(
        self, indicators: Array, is_unseen: Array, numeric_tail: Array, numeric_counts: Array
    ) -> Array:
        """Return the probability (K, n) that a new row of each class has a larger deviance than each row.

        The deviance is -2 log p_k of each level in `indicators` (n, m), plus the chi-squared value that has the tail
        probability `numeric_tail` (K, n) on `numeric_counts` (n,) degrees of freedom. Its distribution is approximated
        by a shifted chi-squared with the same three cumulants. A level in the mask `is_unseen` (n, m) has half a
        count, and a value other than 0 or 1 adds its squared distance from them.
        """
        coding, m = self.coding, len(self.covariance)
        is_observed, levels = ~np.isnan(indicators), np.nan_to_num(indicators).clip(0, 1).round()
        is_level_observed = np.c_[is_observed, is_observed @ coding.membership[:m] > 0]
        deviances = -2 * np.log(self.probabilities)
        mean_deviances = coding.sum_within_features(self.probabilities * deviances)
        deviances -= mean_deviances
        totals = coding.sum_within_features(self.prior_counts + self.counts)
        unseen_deviances = (2 * np.log(totals / JEFFREYS_PSEUDOCOUNT) - mean_deviances)[:, m:]

        excess = deviances @ (coding.append_reference_levels(levels) * is_level_observed).T
        excess += unseen_deviances @ (is_unseen @ coding.membership[:m] > 0).T
        excess += np.nan_to_num(indicators - levels) ** 2 @ (1 / self.covariance.diagonal())
        excess += np.where(numeric_counts, chdtri(np.maximum(numeric_counts, 1), numeric_tail) - numeric_counts, 0)
        variance, third_cumulant = ((self.probabilities * deviances**power) @ is_level_observed.T for power in (2, 3))
        cross_covariance = self.covariance * ~coding.is_same_feature
        for k, slopes in enumerate(coding.subtract_reference_levels(deviances)):
            variance[k] += np.vecdot(slopes * is_observed @ cross_covariance, slopes * is_observed).clip(0)
        variance += 2 * numeric_counts + np.finfo(float).eps
        # A chi-squared needs a positive skewness. At this minimum it is normal.
        skewness = np.maximum((third_cumulant + 8 * numeric_counts) / variance**1.5, CONVERGENCE_TOLERANCE)
        scale = np.sqrt(variance) * skewness / 4
        df = variance / (2 * scale**2)
        tail = chdtrc(df, np.maximum(df + excess / scale, 0))
        return np.where((is_observed | is_unseen).any(axis=1), tail, numeric_tail)

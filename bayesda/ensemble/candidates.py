"""The closed-form candidate models of BayesianRDA."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart, compute_row_predictive_from_scatter
from bayesda.empirical_bayes.low_variance_directions import compute_max_shrinkage
from bayesda.empirical_bayes.shrinkage import estimate_kappa
from bayesda.priors.means import NormalMeansPrior
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.statistics.marginalization import IncompleteRows, WorkingRows
from bayesda.utils.arrays import Array
from bayesda.utils.constants import MIN_STANDARDIZED_VARIANCE, POSITIVE_FLOOR, ROBUST_NU

# The weight, in rows, of a nearly flat prior on the means. An estimated weight would add the offset of a distant class
# to the variances of that class.
FLAT_KAPPA = 1e-3
# The weights, in rows, of the priors that shrink the variances of a class toward their average, and that average toward
# the pooled variance. Without them a class of two rows would have an unstable shrinkage target.
VARIANCE_PRIOR_ROWS, AVERAGE_VARIANCE_PRIOR_ROWS = 2, 3
# With lam the estimated shrinkage, the four levels are
#   minimal    min(1, lam / 10, `compute_max_shrinkage`), so that the candidates include the classical rules
#   mild       sqrt(lam): the geometric mean of one row and lam
#   estimated  lam
#   strong     30 lam, since classification often favors more shrinkage than density estimation
MINIMAL_SHRINKAGE_FACTOR, STRONG_SHRINKAGE_FACTOR = 0.1, 30
# With more axes, four Cholesky factorizations cost less than one eigendecomposition.
_MAX_EIGENDECOMPOSITION_AXES = 50


@dataclass(frozen=True)
class CovarianceStructure:
    """The constraints between the class covariances.

    Attributes
    ----------
    pooling
        The weight of the scatter of the other classes in the scatter of each class: 1 is LDA, and 0 is QDA.
    has_class_target
        Whether to shrink toward the per-class variances instead of the pooled variances.
    """

    pooling: float
    has_class_target: bool


POOLED = CovarianceStructure(pooling=1.0, has_class_target=False)
PARTLY_POOLED = CovarianceStructure(pooling=0.25, has_class_target=True)
SEPARATE = CovarianceStructure(pooling=0.0, has_class_target=True)
SEPARATE_ON_POOLED_SCALES = CovarianceStructure(pooling=0.0, has_class_target=False)
STRUCTURES = (POOLED, PARTLY_POOLED, SEPARATE, SEPARATE_ON_POOLED_SCALES)
TAIL_DFS = (None, ROBUST_NU)
SHRINKAGE_LEVELS = ("minimal", "mild", "estimated", "strong")


@dataclass(frozen=True)
class Candidate:
    """A covariance structure, the tail degrees of freedom (None for the exact predictive) and a shrinkage level."""

    structure: CovarianceStructure
    tail_df: float | None
    shrinkage: str


# In the order of `CandidateModels.compute_log_densities`.
CANDIDATES = tuple(Candidate(*settings) for settings in product(STRUCTURES, TAIL_DFS, SHRINKAGE_LEVELS))


@dataclass(frozen=True)
class CandidateModels:
    """All candidates for one set of statistics. Each structure has one posterior, whose shrinkage is set later."""

    standardized: StandardizedStatistics
    kappa_0: float
    shrinkages: dict[str, float]

    @classmethod
    def fit(cls, data: StandardizedStatistics) -> CandidateModels:
        """Estimate the prior weights from `data`."""
        prior_weights = estimate_kappa(data, np.zeros(data.n_axes))
        shrinkages = {
            "minimal": min(1, MINIMAL_SHRINKAGE_FACTOR * prior_weights.shrinkage, compute_max_shrinkage(data)),
            "mild": prior_weights.shrinkage**0.5,
            "estimated": prior_weights.shrinkage,
            "strong": STRONG_SHRINKAGE_FACTOR * prior_weights.shrinkage,
        }
        return cls(data, prior_weights.kappa_0, shrinkages)

    def _build_scatter_arguments(self, structure: CovarianceStructure) -> dict[str, Any]:
        """Return the arguments of `NormalInverseWishart.from_scatter` for `structure`."""
        data, kappa_0 = self.standardized, min(self.kappa_0, FLAT_KAPPA) if structure.has_class_target else self.kappa_0
        collapsed = make_centered_means_prior(kappa_0, data.n_axes).collapse(data, shared=False)
        scatter = _pool_classes(collapsed.scatter, structure.pooling)
        n_obs = _pool_classes(collapsed.n_obs, structure.pooling)
        target = (
            _compute_class_targets(scatter, n_obs, data) if structure.has_class_target else np.ones(scatter.shape[:2])
        )
        return {
            "scatter": scatter,
            "location": collapsed.location,
            "kappa": collapsed.kappa,
            "target": target,
            "n_obs": n_obs,
        }

    def build_distribution(self, structure: CovarianceStructure) -> NormalInverseWishart:
        """Build the posterior of `structure` by decomposing its scatter."""
        return NormalInverseWishart.from_scatter(
            **self._build_scatter_arguments(structure), n_features=self.standardized.n_features
        )

    def compute_log_densities(self, z: WorkingRows) -> Array:
        """Return the predictive log densities (M, K, n) of the rows `z` (n, q) under every candidate."""
        shrinkages = np.array([self.shrinkages[level] for level in SHRINKAGE_LEVELS])[:, None]
        # A Cholesky factorization may fail if the shrinkage is as small as the rounding error.
        use_cholesky = (
            self.standardized.n_axes > _MAX_EIGENDECOMPOSITION_AXES and shrinkages.min() > MIN_STANDARDIZED_VARIANCE
        )
        log_densities = []
        for structure in STRUCTURES:
            if use_cholesky and not isinstance(z, IncompleteRows):
                row_predictive = compute_row_predictive_from_scatter(
                    z, shrinkages, **self._build_scatter_arguments(structure), n_features=self.standardized.n_features
                )
            else:
                row_predictive = (
                    self.build_distribution(structure).replace_shrinkage(shrinkages).compute_row_predictive(z)
                )
            log_densities += [row_predictive.compute_log_density(tail_df) for tail_df in TAIL_DFS]
        return np.concatenate(log_densities)


def make_centered_means_prior(kappa_0: float, n_axes: int) -> NormalMeansPrior:
    """Return the prior of a candidate on the means, centered at the origin of the working space."""
    return NormalMeansPrior(center=np.zeros(n_axes), kappa_0=kappa_0, is_estimated=True)


def _pool_classes(values: Array, pooling: float) -> Array:
    """Add `pooling` times the `values` (K, ...) of the other classes to each class. Full pooling gives one group."""
    if not pooling:
        return values
    total = values.sum(axis=0, keepdims=True)
    return total if pooling == 1 else (1 - pooling) * values + pooling * total


def _compute_class_targets(scatter: Array, n_obs: Array, data: StandardizedStatistics) -> Array:
    """Return the shrinkage target (K, q) of each class.

    The class variances v are shrunk toward their average a, and a toward the pooled variance, which is 1:

        target = b + r n (v - b) / (n + 2),   b = a^(n / (n + 3))

    The power averages log a with log 1, so that a class with far smaller variances than the others retains them. The
    factor r is 0 if the variances differ between features only by chance; see `_estimate_variance_reliability`. For
    wide data the axes are not features, so only the overall scale is per class: target = (n a + 3) / (n + 3).
    """
    n = n_obs[:, None]
    variances = np.einsum("kjj->kj", scatter) / np.maximum(n - 1, 1)
    average = variances.sum(axis=1, keepdims=True) / data.n_features
    if data.n_null_dims:
        shrunk_average = (n * average + AVERAGE_VARIANCE_PRIOR_ROWS) / (n + AVERAGE_VARIANCE_PRIOR_ROWS)
        return np.broadcast_to(shrunk_average, variances.shape)
    shrunk_average = np.maximum(average, POSITIVE_FLOOR) ** (n / (n + AVERAGE_VARIANCE_PRIOR_ROWS))
    weight = _estimate_variance_reliability(data) * n / (n + VARIANCE_PRIOR_ROWS)
    return weight * variances + (1 - weight) * shrunk_average


def _estimate_variance_reliability(data: StandardizedStatistics) -> float:
    """Return the James-Stein factor for the deviations of the class variances v_kj from their averages a_k.

    If the classes differ only in overall scale, sum_kj df_k (v_kj / a_k - 1)^2 / 2 is approximately chi-squared, with
    (K - 1) (p - 1) degrees of freedom.
    """
    df = data.get_group_df(shared=False)
    sums_of_squares = np.einsum("kjj->kj", data.scatter)
    averages = np.maximum(sums_of_squares.mean(axis=1, keepdims=True), POSITIVE_FLOOR)
    statistic = df @ ((sums_of_squares / averages - 1) ** 2).sum(axis=1) / 2
    null_df = (np.count_nonzero(df) - 1) * (data.n_features - 1)
    return float(np.clip(1 - (null_df - 2) / max(statistic, POSITIVE_FLOOR), 0, 1))

"""Choose the algorithm from the size and kind of a problem. Every threshold that switches a fit is defined here.

The functions are pure, and take only counts and flags. A fit stores its `InferencePlan`, which `summary` describes.
The tolerances that select an estimator for each new row are fields of `MonteCarlo`, so that a saved model keeps them.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from bayesda.utils.arrays import Array
from bayesda.utils.constants import MIN_TESTED_ROWS

# Three regimes of rows per feature.
# Chance makes no eigenvalue of a sample covariance smaller than (1 - sqrt(1/2))^2 = 0.09 times its true value.
WELL_CONDITIONED_ROWS_PER_FEATURE = 2
# The data outweigh any default prior.
DATA_DOMINATED_ROWS_PER_FEATURE = 10
# The influence of a typical row on the fit is negligible.
ASYMPTOTIC_ROWS_PER_FEATURE = 50

# With more features than this and than rows, scatter matrices are stored as low-rank factors.
MAX_DENSE_FEATURES = 200
# The dependence between m indicator columns costs m^3. Wide data with more treat them as numeric features.
MAX_INDICATOR_AXES = 1000
# EM keeps rows in memory up to this many cells.
MAX_BUFFERED_CELLS = 2**19

# One transition of the sampler costs p^3 for p features, so above this a fit takes minutes.
MAX_SAMPLED_FEATURES = 200
# Above this, sampling takes over about 20 s, so the default priors are conjugate.
MAX_FEATURES_SAMPLED_BY_DEFAULT = 80
# A Gibbs sweep over q columns costs about (incomplete rows) x (q + 10)^2. Above this cost a fit takes many seconds,
# and has enough rows for the expected statistics of EM to be accurate.
MAX_SWEEP_COST = 1e6
# The cost of drawing the Student-t weight of a row, relative to imputing the row.
_RELATIVE_WEIGHT_COST = 0.2

# With fewer rows per feature, a prior that was estimated from a row leaks its label into a leave-one-out shortcut.
_MIN_ROWS_PER_FEATURE_FOR_LOO_SHORTCUT = 5
# One closed-form refit per row takes about a second at these limits.
_MAX_REFIT_COUNT, _MAX_REFIT_FLOPS = 300, 1e9

# From this many observations, BayesianRDA keeps classical LDA or QDA unless the stack is significantly better.
MIN_ROWS_FOR_CLASSICAL_RULE = 2000
# A training fold with fewer within-class degrees of freedom cannot estimate a variance, so nothing is cross-validated.
MIN_FOLD_DF = 2
# Stacking estimates a few dozen weights, so it scores a subsample: of this many rows x classes, or this many rows.
_STACKING_SAMPLE_CELLS, _MIN_STACKING_ROWS = 20_000, 2500
# The subsample includes up to this many rows of a rare class.
_RARE_CLASS_ROWS = 200
# A fold costs K q^3. Above this total, stacking scores only enough folds for this many rows, and to test each class.
_MAX_FOLD_FLOPS, _MIN_HELD_OUT_ROWS = 1.3e10, 400

type Algorithm = Literal["closed_form", "hmc", "nuts", "ensemble", "imported"]

_DESCRIPTIONS = {
    "closed_form": "The posterior has a closed form, so no sampling was needed.",
    "hmc": "The posterior was sampled by Hamiltonian Monte Carlo within a Gibbs sampler.",
    "nuts": "The posterior was sampled by the No-U-Turn Sampler (NUTS).",
    "ensemble": "Several closed-form models were calibrated and combined by cross-validation (stacking).",
    "imported": "The posterior draws are those of your own model.",
}


@dataclass(frozen=True)
class InferencePlan:
    """The algorithm of a fit, and its method for each kind of latent variable. That is None if the fit has none.

    "sampling" draws the latent variables with the parameters, which is exact. "em" replaces them by their expected
    statistics. "regression" imputes wide data from their principal components. EM also runs before "sampling", to
    provide the feature scales, the hyperparameters and the initial state.
    """

    algorithm: Algorithm
    missing_values: Literal["sampling", "em", "regression"] | None = None
    student_t_weights: Literal["sampling", "em"] | None = None

    @property
    def samples_latent_variables(self) -> bool:
        """Return whether the sampler needs the rows, and not only their statistics."""
        return "sampling" in (self.missing_values, self.student_t_weights)

    def describe(self) -> list[str]:
        """Return one sentence for the algorithm, and one for each kind of latent variable."""
        methods = {
            "sampling": "were sampled with the parameters.",
            "em": "were estimated by the EM algorithm, so the posterior is approximate.",
            "regression": "were imputed by regression on principal components, so the posterior is approximate.",
        }
        latent_methods = {"Missing values": self.missing_values, "The rows' Student-t weights": self.student_t_weights}
        sentences = [f"{name} {methods[method]}" for name, method in latent_methods.items() if method]
        return [_DESCRIPTIONS[self.algorithm], *sentences]


class LatentRowCounts(NamedTuple):
    """The numbers of rows that a Gibbs sweep would visit: to impute them, or only to draw their Student-t weights."""

    incomplete: float
    complete: float


@dataclass(frozen=True, kw_only=True)
class ProblemTraits:
    """The facts about a model and its training data that determine the algorithm.

    Attributes
    ----------
    is_conjugate, is_proper
        Whether the prior would give Gaussian classes a closed form, and whether it integrates to 1.
    imputation
        The method that computed the expected statistics of the missing values. None if no value is missing.
    feature_count, column_count
        The number of numeric features, and that number plus the indicator columns.
    latent_row_counts
        None if no row has a latent variable, or if the sampler cannot be given all such rows.
    """

    is_ensemble: bool
    uses_nuts: bool
    is_conjugate: bool
    is_proper: bool
    is_student_t: bool
    imputation: Literal["em", "regression"] | None
    row_count: float
    feature_count: int
    column_count: int
    latent_row_counts: LatentRowCounts | None


def choose_plan(traits: ProblemTraits) -> InferencePlan:
    """Choose the algorithm. Latent variables are sampled if that is valid and fast enough, and otherwise estimated."""
    if traits.is_ensemble:
        return InferencePlan("ensemble", traits.imputation)
    sampler: Algorithm = "nuts" if traits.uses_nuts else "hmc"
    if _can_sample_latent_variables(traits):
        return InferencePlan(sampler, traits.imputation and "sampling", "sampling" if traits.is_student_t else None)
    algorithm = "closed_form" if traits.is_conjugate and not traits.uses_nuts else sampler
    return InferencePlan(algorithm, traits.imputation, "em" if traits.is_student_t else None)


def _can_sample_latent_variables(traits: ProblemTraits) -> bool:
    # Under an improper prior, missing or tied values can make the posterior improper.
    if (counts := traits.latent_row_counts) is None or not traits.is_proper:
        return False
    max_feature_count = MAX_SAMPLED_FEATURES if traits.is_student_t else MAX_FEATURES_SAMPLED_BY_DEFAULT
    if traits.is_conjugate and not traits.uses_nuts and traits.feature_count > min(traits.row_count, max_feature_count):
        return False
    # With few rows per feature, the weights cost little relative to the rest of a sweep.
    has_many_rows = sum(counts) > DATA_DOMINATED_ROWS_PER_FEATURE * traits.feature_count
    effective_row_count = counts.incomplete + has_many_rows * _RELATIVE_WEIGHT_COST * counts.complete
    return effective_row_count * (traits.column_count + 10) ** 2 <= MAX_SWEEP_COST


def defaults_to_conjugate_prior(row_count: float, feature_count: int) -> bool:
    """Return whether the default covariance prior is the inverse Wishart, because LKJ would be too slow to sample."""
    return feature_count > min(row_count, MAX_FEATURES_SAMPLED_BY_DEFAULT)


def uses_low_rank_scatter(row_count: float, feature_count: int) -> bool:
    """Return whether the data are wide: their scatter matrices are stored as factors, in the span of the rows."""
    return feature_count > max(row_count, MAX_DENSE_FEATURES)


def imputes_by_regression(row_count: float, feature_count: int) -> bool:
    """Return whether there are too few rows for EM to estimate a covariance, so that a factor model imputes."""
    return feature_count > row_count


def compute_max_buffered_rows(column_count: int) -> int:
    """Return the number of rows with latent variables to keep in memory. EM makes passes over any larger dataset."""
    return max(MAX_BUFFERED_CELLS // column_count, DATA_DOMINATED_ROWS_PER_FEATURE * column_count)


def compute_stacking_rates(class_counts: Array) -> Array:
    """Return the fraction (K,) of each class's rows that stacking scores."""
    class_count = len(class_counts)
    overall_rate = max(_STACKING_SAMPLE_CELLS / class_count, _MIN_STACKING_ROWS) / class_counts.sum()
    rare_row_count = min(_RARE_CLASS_ROWS, _MIN_STACKING_ROWS / class_count)
    return np.clip(rare_row_count / np.maximum(class_counts, rare_row_count), overall_rate, 1)


def compute_max_classical_weight(observation_count: float) -> float:
    """Return the weight that classical LDA or QDA may take from the stack. It rises linearly, to avoid a jump."""
    return float(np.interp(observation_count, [MIN_ROWS_FOR_CLASSICAL_RULE / 2, MIN_ROWS_FOR_CLASSICAL_RULE], [0, 1]))


def count_stacking_folds(fold_sizes: Array, class_count: int, axis_count: int) -> int:
    """Return the maximum number of folds that stacking scores, given the number of rows in each."""
    min_row_count = max(_MIN_HELD_OUT_ROWS, MIN_TESTED_ROWS * class_count)
    min_fold_count = int(np.searchsorted(np.cumsum(fold_sizes), min_row_count)) + 1
    return max(min_fold_count, int(_MAX_FOLD_FLOPS / (class_count * axis_count**3)))


@dataclass(frozen=True, kw_only=True)
class LooPlan:
    """The method by which a predictive scores held-out training rows. The default is to refit in ten folds.

    Attributes
    ----------
    shortcut
        The name of the method behind `Predictive.leave_one_out`. None if that would be optimistic, or does not exist.
    refit
        The name to report for a refit without one row.
    refit_every_row
        Whether refits are cheap enough for one per row.
    folds_on_noise
        Whether ten folds replace a result that is worse than chance. False under a prior that the user gave.
    has_pareto_k
        Whether results have that column.
    """

    shortcut: str | None = None
    refit: str = "refit"
    refit_every_row: bool = False
    folds_on_noise: bool = False
    has_pareto_k: bool = False


def plan_conjugate_loo(
    distinct_row_count: int,
    observation_count: float,
    feature_count: int,
    refit_flops: int,
    *,
    is_prior_estimated: bool,
    has_estimated_centers: bool,
) -> LooPlan:
    """Choose a downdate, which is exact for a fixed prior. Refit an estimated prior if that is cheap or necessary."""
    is_cheap = distinct_row_count <= _MAX_REFIT_COUNT and distinct_row_count * refit_flops <= _MAX_REFIT_FLOPS
    # With fewer rows, removing one row from a class leaks its label, so the folds must be stratified.
    refit_every_row = is_cheap and distinct_row_count >= WELL_CONDITIONED_ROWS_PER_FEATURE * feature_count
    if not is_prior_estimated:
        return LooPlan(shortcut="exact", refit="exact", refit_every_row=refit_every_row)
    if refit_every_row:
        return LooPlan(refit="exact", refit_every_row=True, folds_on_noise=True)
    # A center for each class was estimated from its rows, so a downdate would leave a row's label in the prior.
    if has_estimated_centers or observation_count < _MIN_ROWS_PER_FEATURE_FOR_LOO_SHORTCUT * feature_count:
        return LooPlan(refit="exact")
    return LooPlan(shortcut="exact", refit="exact", folds_on_noise=True)


def plan_sampled_loo(observation_count: float, feature_count: int, *, is_prior_estimated: bool) -> LooPlan:
    """Choose Pareto-smoothed importance sampling if there are enough rows per feature for it to be unbiased."""
    is_unbiased = observation_count >= _MIN_ROWS_PER_FEATURE_FOR_LOO_SHORTCUT * feature_count
    return LooPlan(shortcut="psis" if is_unbiased else None, folds_on_noise=is_prior_estimated, has_pareto_k=True)

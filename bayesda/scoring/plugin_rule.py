"""The classical plug-in rule: Gaussians at the sample means and the unbiased covariances."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayesda.distributions.categorical_regression import IndicatorMoments
from bayesda.distributions.gaussian import GaussianDraws, compute_gaussian_log_density
from bayesda.inference.fit import Fit
from bayesda.latent.training_data import TrainingData
from bayesda.priors.jeffreys import JeffreysPrior
from bayesda.priors.means import NormalMeansPrior
from bayesda.resampling.cross_validation import Fold, cross_validate
from bayesda.resampling.folds import make_stratified_folds
from bayesda.resampling.groups import find_groups
from bayesda.statistics.collinearity import describe_singularity
from bayesda.statistics.feature_layout import FeatureLayout
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.statistics.marginalization import IncompleteRows, WorkingRows
from bayesda.statistics.rows import Rows
from bayesda.statistics.standardization import standardize_statistics
from bayesda.utils.arrays import Array, log_softmax


@dataclass(frozen=True)
class PluginRule:
    """The Gaussians, as a single draw, and the log class probabilities (K,)."""

    gaussians: GaussianDraws
    log_pi: Array

    @classmethod
    def from_fit(cls, fit: Fit) -> PluginRule:
        """Build the rule from the scatter divided by N - K (pooled) or by n_k - 1 (per class).

        For BayesianRDA, use whichever of the two is closer to the fitted covariance structure.
        """
        standardized = fit.require_standardized()
        pooled = fit.is_pooled
        if (layout := _get_mixed_layout(fit)) is None:
            gaussians = _estimate_gaussians(fit, standardized, pooled, fit.feature_names)
        else:
            gaussians = _estimate_mixed_gaussians(fit, layout)
        class_weights = standardized.counts / (
            1 if fit.weight_sums is None else fit.weight_sums.compute_scales(fit.labels)
        )
        pi = fit.pi if fit.proportions.is_fixed else class_weights / class_weights.sum()
        return cls(gaussians, np.log(pi))

    def compute_log_joint(self, z: WorkingRows) -> Array:
        """Return log pi_k + log Normal(z | mu_k, Sigma_k), shaped (K, n)."""
        return self.gaussians.compute_log_density(z)[..., 0] + self.log_pi[:, None]


def _get_mixed_layout(fit: Fit) -> FeatureLayout | None:
    """Return the layout if the rule is QDA on numeric features and LDA on indicator columns, and otherwise None.

    If there are no one-hot encoded features, 0/1 columns are treated as numeric.
    """
    regression = fit.posterior.categorical_regression
    return regression.layout if regression is not None and fit.columns.one_hot_levels and not fit.is_pooled else None


def _estimate_gaussians(
    fit: Fit, standardized: StandardizedStatistics, pooled: bool, feature_names: Array
) -> GaussianDraws:
    if cause := describe_singularity(standardized, pooled, fit.labels, feature_names):
        raise ValueError(
            f"The classical plug-in rule is undefined, because {cause}. "
            "Use kind='predictive', which does not invert the sample covariance."
        )
    covariance = standardized.get_group_scatter(pooled) / standardized.get_group_df(pooled)[:, None, None]
    return GaussianDraws.from_single_draw(standardized.means, covariance)


def _estimate_mixed_gaussians(fit: Fit, layout: FeatureLayout) -> GaussianDraws:
    """Combine per-class covariances of numeric features with a pooled least-squares regression of the indicators."""
    standardized, numeric, indicators = fit.require_standardized(), layout.numeric_indices, layout.indicator_indices
    pooled = _estimate_gaussians(fit, standardized, True, fit.feature_names).compute_covariance()[0, 0]
    slopes = np.linalg.solve(pooled[np.ix_(numeric, numeric)], pooled[np.ix_(numeric, indicators)]).T
    residual = pooled[np.ix_(indicators, indicators)] - slopes @ pooled[np.ix_(numeric, indicators)]
    effects = standardized.means[:, indicators] - standardized.means[:, numeric] @ slopes.T
    moments = IndicatorMoments(layout=layout, slopes=slopes, residual=residual, effects=effects)
    numeric_gaussians = _estimate_gaussians(
        fit, layout.select_numeric_statistics(standardized), False, fit.feature_names[numeric]
    )
    return moments.join_draws(numeric_gaussians, effects)


def compute_loo_plugin_log_proba(fit: Fit, rows: Rows) -> Array:
    """Return leave-one-out log probabilities (n, K) of the plug-in rule, with fixed class proportions as in MASS."""
    log_pi = PluginRule.from_fit(fit).log_pi
    standardized = fit.require_standardized()
    rows = fit.preprocess_rows(rows)
    if isinstance(z := fit.space.embed(rows.values), IncompleteRows):
        raise ValueError(
            "Leave-one-out cross-validation of the classical plug-in rule needs complete rows, but X has missing "
            "values. Use kind='predictive', which accepts them."
        )
    if rows.groups is not None:
        return _cross_validate_plugin_rule(fit, rows, log_pi)
    layout = _get_mixed_layout(fit)
    log_density = _compute_loo_log_density(standardized, z, rows, pooled=fit.is_pooled or layout is not None)
    if layout is not None and len(layout.numeric_indices):
        compute_numeric_log_density = partial(
            _compute_loo_log_density, layout.select_numeric_statistics(standardized), z[:, layout.numeric_indices], rows
        )
        log_density += compute_numeric_log_density(pooled=False) - compute_numeric_log_density(pooled=True)
    return log_softmax(log_density + log_pi[:, None]).T


def _cross_validate_plugin_rule(fit: Fit, rows: Rows, log_pi: Array) -> Array:
    """Return held-out log probabilities (n, K) of the plug-in rule by refitting, as a downdate cannot remove groups."""
    training = TrainingData(fit.require_statistics(), rows)
    groups = find_groups(rows, training.statistics, fit.space)

    def score_fold(fold: Fold) -> tuple[Array]:
        space, standardized = standardize_statistics(
            training.exclude_fold(fold.holdout_weights).statistics, parent=fit.space
        )
        rule = replace(PluginRule.from_fit(replace(fit, space=space, standardized=standardized)), log_pi=log_pi)
        return (log_softmax(rule.compute_log_joint(space.embed(rows.values[fold.row_indices]))).T,)

    folds = make_stratified_folds(groups) * ~groups.find_singleton_rows()
    return cross_validate(folds, score_fold, "Refitting", np.tile(log_pi, (len(rows), 1)))[0]


def _compute_loo_log_density(standardized: StandardizedStatistics, z: Array, rows: Rows, *, pooled: bool) -> Array:
    """Return the leave-one-out Gaussian log densities (K, n).

    Under the Jeffreys prior, Psi is the scatter and `wishart_df` is its divisor, so the conjugate downdate applies.
    """
    p = standardized.n_features
    distribution = JeffreysPrior().compute_conjugate_posterior(
        NormalMeansPrior.make_flat(p).collapse(standardized, shared=pooled)
    )
    downdated = distribution.downdate(z, rows.codes, rows.weights)
    if not np.isfinite(downdated.distances).all():
        raise ValueError(
            "Leave-one-out cross-validation of the classical plug-in rule is undefined, because removing a row makes a "
            "covariance matrix singular. Use kind='predictive'."
        )
    return compute_gaussian_log_density(
        downdated.distances, downdated.log_det, p, inflation=1 / (downdated.predictive_df + p - 1)
    )

"""Fit a model to training data: standardize, choose a plan, resolve the priors, and compute the posterior.

`fit_model` runs the steps: `FitSetup.from_training_data`, then `FitSetup.build_problem` and `InferenceProblem.solve`
(in `solvers.py`) for LDA and QDA, or `fit_ensemble` for RDA.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayesda.empirical_bayes.categorical_effects import estimate_categorical_regression
from bayesda.empirical_bayes.sparse_shifts import find_shift_directions
from bayesda.ensemble.fitting import fit_ensemble
from bayesda.inference.augmented_rows import AugmentedRows, count_latent_rows
from bayesda.inference.config import FitConfig
from bayesda.inference.draw_limits import compute_chain_length, validate_sampler_limits
from bayesda.inference.fit import Fit
from bayesda.inference.generative_model import GenerativeModel
from bayesda.inference.solvers import InferenceProblem
from bayesda.latent.student_t import compute_relative_efficiency
from bayesda.latent.training_data import TrainingData, fit_latent_variables
from bayesda.plan import InferencePlan, ProblemTraits, choose_plan
from bayesda.posterior.corrections import (
    compute_missing_value_correction,
    compute_slope_correction,
    compute_standardized_mean_correction,
    correct_expected_statistics,
)
from bayesda.posterior.monte_carlo import MonteCarlo
from bayesda.predictive.base import Predictive
from bayesda.predictive.construction import build_predictive
from bayesda.priors.base import Units, read_per_feature_values
from bayesda.priors.inverse_wishart import InverseWishart
from bayesda.priors.jeffreys import Jeffreys
from bayesda.priors.joint import JointPrior, get_prior_class
from bayesda.priors.means import NormalMeans, label_centers, read_centers
from bayesda.priors.proportions import ClassProportions, DirichletProportions, FixedProportions
from bayesda.priors.student_t import DegreesOfFreedomPrior
from bayesda.statistics.feature_layout import FeatureLayout
from bayesda.statistics.feature_space import FeatureSpace, StandardizedStatistics
from bayesda.statistics.standardization import PriorDirections, standardize_statistics
from bayesda.statistics.sufficient_statistics import Statistics
from bayesda.tables.classes import Classes
from bayesda.utils.arrays import Array


@dataclass(frozen=True)
class FitSetup:
    """The inputs and decisions of a fit that precede the computation of the posterior.

    Attributes
    ----------
    config, plan
        The configuration with its default priors applied, and the algorithm chosen for it.
    standardized
        The statistics of all features, numeric and indicator, in the working space.
    layout
        The split of the features into numeric features and indicator columns, or None if all are treated as numeric.
    mean_covariance_correction
        (K, q, q): the covariance that missing values add to the sample means, or None.
    dirichlet, proportions
        The posterior of the training class proportions, and the proportions to predict with. They are the same unless
        `priors` fixes the latter.
    """

    config: FitConfig
    plan: InferencePlan
    training: TrainingData
    units: Units
    standardized: StandardizedStatistics
    layout: FeatureLayout | None
    mean_covariance_correction: Array | None
    dirichlet: DirichletProportions
    proportions: ClassProportions
    monte_carlo: MonteCarlo

    @classmethod
    def from_training_data(
        cls, config: FitConfig, training: TrainingData, classes: Classes, parent: FeatureSpace | None = None
    ) -> FitSetup:
        """Standardize the statistics, apply the default priors, and choose the inference plan.

        For a refit, `parent` is the feature space of the fit to the full data.
        """
        if (student_t_model := config.student_t_model) is not None and training.statistics.student_t is None:
            if training.rows is not None:
                statistics = fit_latent_variables(training.rows, training.statistics, student_t_model).statistics
                training = replace(training, statistics=statistics)
            if training.statistics.student_t is None:  # there are no numeric features for a Student t to model
                config = replace(config, likelihood=None)
        statistics = training.statistics
        labels = statistics.labels
        dirichlet = DirichletProportions.resolve(config.proportion_prior, classes, labels, statistics.counts)
        proportions = (
            dirichlet if config.priors is None else FixedProportions(classes.read_probabilities(config.priors, labels))
        )

        if isinstance(config.mean_prior, NormalMeans):
            config = replace(config, mean_prior=label_centers(config.mean_prior, classes))
        space, standardized = standardize_statistics(
            statistics, parent, partial(_compute_prior_directions, config, statistics)
        )
        layout = config.build_layout(statistics, space)
        numeric_statistics = standardized if layout is None else layout.select_numeric_statistics(standardized)
        if layout is not None and not len(layout.numeric_indices) and config.kind != "rda":
            # The priors apply only to numeric features. With none, use the closed form.
            config = replace(config, covariance_prior=InverseWishart(), mean_prior=NormalMeans(), sampler="auto")
        config = config.apply_default_priors(statistics.counts.sum(), numeric_statistics.n_features, numeric_statistics)
        validate_sampler_limits(config, numeric_statistics.n_features, len(labels))
        chain_length = compute_chain_length(config, len(labels), standardized.n_axes, standardized.n_features)
        return cls(
            config=config,
            plan=choose_plan(_collect_traits(config, training, space, layout)),
            training=training,
            units=Units(space, statistics.columns, labels),
            standardized=standardized,
            layout=layout,
            mean_covariance_correction=compute_standardized_mean_correction(statistics, space),
            dirichlet=dirichlet,
            proportions=proportions,
            monte_carlo=MonteCarlo(n_chains=config.chains, chain_length=chain_length, seed=config.seed),
        )

    def build_problem(self, *, verbose: bool) -> InferenceProblem:
        """Resolve the priors of LDA or QDA against the data, and return the problem to solve."""
        config, units = self.config, self.units
        layout, regression = self.layout, None
        if layout is not None:
            rows = self.training.rows if self.plan.samples_latent_variables else None
            regression = estimate_categorical_regression(
                layout, self.training.statistics, units.space, self.standardized, rows
            )
        numeric_feature_count = self.standardized.n_features if layout is None else len(layout.numeric_features)
        student_t = None if config.likelihood is None else self.training.statistics.student_t
        augmented_rows = None
        if self.plan.samples_latent_variables:
            augmented_rows = AugmentedRows.from_training_data(
                self.training, units.space, regression, is_student_t=config.likelihood is not None
            )
        numeric_statistics, mean_correction = self.standardized, self.mean_covariance_correction
        if isinstance(config.covariance_prior, Jeffreys):  # a flat prior takes no variance from the means
            numeric_statistics = numeric_statistics.add_imputation_covariance(mean_correction)
        elif not augmented_rows:
            numeric_statistics = correct_expected_statistics(
                numeric_statistics, self.training.statistics, units.space, mean_correction
            )
        if layout is not None:
            numeric_statistics, units = (
                layout.select_numeric_statistics(numeric_statistics),
                units.select_numeric(layout),
            )
        if student_t is not None and augmented_rows is None:
            numeric_statistics = numeric_statistics.scale_counts(
                compute_relative_efficiency(student_t.nu, numeric_feature_count)
            )
        prior = JointPrior.resolve(
            config.covariance_prior, config.mean_prior, numeric_statistics, units, shared=config.shared
        )
        if augmented_rows is not None and augmented_rows.has_missing_values:
            prior = replace(
                prior,
                covariance=prior.covariance.regularize_for_missing_values(
                    augmented_rows.complete_row_statistics, numeric_statistics
                ),
            )
        if config.likelihood is not None:
            covariance_prior = prior.covariance.regularize_for_student_t(numeric_statistics)
            prior = replace(
                prior, covariance=covariance_prior, degrees_of_freedom=DegreesOfFreedomPrior(config.likelihood.nu)
            )
        model = GenerativeModel(
            prior, self.proportions, numeric_statistics, self.standardized, self.units, regression, config.shared
        )
        return InferenceProblem(
            config, self.plan, model, augmented_rows, self.training.rows, student_t, self.monte_carlo, verbose
        )


def _collect_traits(
    config: FitConfig, training: TrainingData, space: FeatureSpace, layout: FeatureLayout | None
) -> ProblemTraits:
    """Collect the properties of the model and data from which `choose_plan` selects the algorithm."""
    numeric_columns = space.column_indices if layout is None else space.column_indices[layout.numeric_features]
    missing = training.statistics.missing
    is_ensemble, is_student_t = config.kind == "rda", config.likelihood is not None
    latent_row_counts = None
    if not is_ensemble:
        latent_row_counts = count_latent_rows(
            training, numeric_columns, is_student_t=is_student_t, uses_nuts=config.uses_nuts
        )
    return ProblemTraits(
        is_ensemble=is_ensemble,
        uses_nuts=config.uses_nuts,
        is_conjugate=is_ensemble or config.is_conjugate,
        is_proper=not isinstance(config.covariance_prior, Jeffreys),
        is_student_t=is_student_t,
        imputation=None if missing is None else "regression" if missing.imputed_scatter is None else "em",
        row_count=training.statistics.counts.sum(),
        feature_count=len(numeric_columns),
        column_count=space.n_features,
        latent_row_counts=latent_row_counts,
    )


def fit_model(
    config: FitConfig,
    training: TrainingData,
    classes: Classes,
    *,
    parent: FeatureSpace | None = None,
    verbose: bool = False,
) -> Fit:
    """Fit the model of `config` to `training`, which must already be validated.

    For a refit to a subset of the rows, `parent` is the feature space of the fit to the full data. `verbose` enables
    the sampler's progress bar and convergence warnings.
    """
    setup = FitSetup.from_training_data(config, training, classes, parent)
    statistics, space, proportions = setup.training.statistics, setup.units.space, setup.proportions
    predictive: Predictive
    if setup.plan.algorithm == "ensemble":
        log_pi = np.log(setup.dirichlet.mean)
        posterior, predictive = fit_ensemble(training, space, setup.standardized, log_pi, setup.monte_carlo)
    else:
        posterior, proportions = setup.build_problem(verbose=verbose).solve()
        predictive = build_predictive(posterior)
    correction = None
    if statistics.missing is not None and not setup.plan.samples_latent_variables:
        correction = compute_missing_value_correction(posterior, statistics, space, setup.mean_covariance_correction)
    elif statistics.missing is not None and posterior.categorical_regression is not None:
        correction = compute_slope_correction(posterior, statistics, space)
    return Fit(
        labels=statistics.labels,
        classes=classes,
        columns=statistics.columns,
        space=space,
        posterior=replace(posterior, missing_value_correction=correction),
        predictive=predictive,
        proportions=proportions,
        training_proportions=setup.dirichlet.mean,
        statistics=statistics,
        standardized=setup.standardized,
        plan=setup.plan,
        config=setup.config,
    )


def make_refit_function(fit: Fit, training: TrainingData, draws: int) -> Callable[[Array], Fit]:
    """Return a function that refits the model to `training` minus the row weights (n,) that it is passed.

    Each refit fixes the class proportions at `fit.pi`, and uses two chains of length `draws`.
    """
    assert fit.config is not None
    config = replace(fit.config, priors=fit.pi, sampler="auto", chains=2, draws=draws)
    return lambda holdout_weights: fit_model(
        config, training.exclude_fold(holdout_weights), Classes(fit.classes.labels), parent=fit.space
    )


def fit_linear_surrogate(fit: Fit, statistics: Statistics) -> Fit:
    """Fit closed-form LDA to `statistics` in the feature space of `fit`, for analyses of the class means alone."""
    seed = fit.posterior.monte_carlo.seed
    config = FitConfig(
        kind="lda", seed=seed, covariance_prior=InverseWishart(), mean_prior=NormalMeans(), priors=fit.pi
    )
    return fit_model(config, TrainingData(statistics), Classes(fit.classes.labels), parent=fit.space)


def _compute_prior_directions(
    config: FitConfig, statistics: Statistics, feature_space: FeatureSpace
) -> PriorDirections:
    """Return the prior centers, sd or shift directions that the working space of wide data must span."""
    if config.kind == "rda":
        return PriorDirections()
    config = config.apply_default_priors(statistics.counts.sum(), feature_space.n_features)
    sd = get_prior_class(config.covariance_prior).get_user_sd(config.covariance_prior)
    center = getattr(config.mean_prior, "center", None)
    directions = PriorDirections(
        centers=read_centers(center, statistics.columns, feature_space.column_indices, statistics.labels),
        sd=read_per_feature_values(sd, statistics.columns, feature_space.column_indices, "sd", positive=True),
    )
    if config.mean_prior is None and isinstance(config.covariance_prior, InverseWishart):
        space, standardized = standardize_statistics(statistics, feature_space, lambda _: directions)
        return directions._replace(vectors=find_shift_directions(standardized, space))
    return directions

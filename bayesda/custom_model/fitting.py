"""Fit a user-defined PyMC model: build it, validate it, and sample it with nutpie."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
from scipy.special import log_softmax, logsumexp

from bayesda.custom_model.model_checks import build_validated_density, validate_model_structure
from bayesda.dataset.passes import profile_dataset
from bayesda.dataset.source import InMemorySource
from bayesda.distributions.pymc_row_density import RowDensity, find_parameters, find_row_dims
from bayesda.inference.config import FitConfig
from bayesda.inference.fit import Fit
from bayesda.plan import InferencePlan
from bayesda.posterior.monte_carlo import MonteCarlo
from bayesda.posterior.parameters import ParameterPosterior
from bayesda.posterior.sampled import CustomModelPosterior
from bayesda.predictive.custom_model import CustomModelPredictive
from bayesda.priors.means import LabeledDraws
from bayesda.priors.proportions import DirichletProportions, FixedProportions
from bayesda.samplers import nuts
from bayesda.samplers.diagnostics import SamplerRun, compute_diagnostics
from bayesda.statistics.input_coding import InputCoding
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import Statistics, rotate_to_principal_axes
from bayesda.tables.classes import Classes
from bayesda.tables.labels import format_label_name
from bayesda.utils.arrays import Array
from bayesda.utils.constants import DEFAULT_CHAIN_LENGTH
from bayesda.utils.precision import use_float64
from bayesda.utils.progress import progress_bar
from bayesda.validation import input_checks

type ModelBuilder = Callable[[Array, Array], pm.Model]


@use_float64()
def build_labeled_model(build: ModelBuilder, coding: InputCoding, labels: Array, X: Array, y: Array) -> pm.Model:
    """Build the model of rows `X` (n, p) and class indices `y`, and label its integer class and feature dims."""
    model = build(coding.to_build_input(X), y.copy())
    validate_model_structure(model, X, y)
    names = {"class": labels.tolist()} | dict.fromkeys(("feature", "feature_bis"), coding.columns.input_names)
    for dim, coordinates in names.items():
        if model.coords.get(dim) == tuple(range(len(coordinates))):
            model.set_dim(dim, len(coordinates), coordinates)
    return model


def build_model_from_rows(build: ModelBuilder, coding: InputCoding, labels: Array, rows: Rows) -> pm.Model:
    """Build the labeled model from `rows` in the user's units."""
    return build_labeled_model(
        build, coding, labels, coding.to_model_input(coding.space.embed(rows.values)), rows.codes
    )


def read_training_rows(X: Any, y: Any) -> tuple[Rows, InputCoding, Classes, Statistics]:
    """Return the training rows, their input coding, their classes and their statistics."""
    source = InMemorySource.read(X, y)
    profile = profile_dataset(source)
    statistics = profile.statistics
    classes = Classes(statistics.labels, profile.declared_order, name=format_label_name(y))
    input_checks.validate_classes(statistics, classes)
    rows = source.read_rows(classes.labels)
    return (
        rows,
        InputCoding.from_table(source.table, rows.values, statistics),
        classes,
        rotate_to_principal_axes(statistics),
    )


@progress_bar("Fitting")
def fit_custom_model(config: FitConfig, X: Any, y: Any) -> Fit:
    """Fit the model that `config.build` returns. See `PyMCClassifier.fit`."""
    rows, coding, classes, statistics = read_training_rows(X, y)
    model = build_model_from_rows(config.build, coding, classes.labels, rows)
    density = build_validated_density(model, model["X"].get_value(), rows.codes)
    dirichlet = DirichletProportions(np.ones(len(classes.labels)), statistics.counts)
    monte_carlo = MonteCarlo(
        n_chains=config.chains, chain_length=config.draws or DEFAULT_CHAIN_LENGTH, seed=config.seed
    )
    predictive = _sample_predictive(
        config, model, _compile_model(model), density, coding, dirichlet, monte_carlo, verbose=True
    )
    return Fit(
        labels=classes.labels,
        classes=classes,
        columns=statistics.columns,
        space=coding.space,
        posterior=ParameterPosterior(predictive.posterior),
        predictive=predictive,
        proportions=FixedProportions(np.exp(predictive.log_proportions)) if density.observes_label else dirichlet,
        training_proportions=dirichlet.mean,
        statistics=statistics,
        standardized=None,
        plan=InferencePlan("nuts"),
        config=config,
    )


def make_refit_function(fit: Fit, rows: Rows, draws: int) -> Callable[[Array], Fit]:
    """Return a function that maps holdout weights (n,) for the training `rows` to a fit without those rows.

    The model is compiled once, so any constant that `build` computed from the rows is not recomputed.
    """
    config, predictive = fit.config, fit.predictive
    assert config is not None and isinstance(predictive, CustomModelPredictive)
    model = build_model_from_rows(config.build, predictive.coding, fit.labels, rows)
    compiled_model = _compile_model(model)
    monte_carlo = replace(fit.posterior.monte_carlo, n_chains=2, chain_length=draws)

    def refit(holdout_weights: Array) -> Fit:
        is_training_row = rows.weights - holdout_weights > 0
        data_values = {name: model[name].get_value()[is_training_row] for name in ("X", "y")} | dict.fromkeys(
            find_row_dims(model), is_training_row.sum()
        )
        sampler = compiled_model
        for name, value in data_values.items():
            with suppress(KeyError):  # nutpie holds only the data that the density uses
                sampler = sampler.with_data(**{name: value})
        proportions = DirichletProportions(
            np.ones(len(fit.labels)), np.bincount(rows.codes[is_training_row], minlength=len(fit.labels))
        )
        density, coding = predictive.density, predictive.coding
        refitted_predictive = _sample_predictive(
            config, model, sampler, density, coding, proportions, monte_carlo, verbose=False
        )
        return replace(fit, posterior=ParameterPosterior(refitted_predictive.posterior), predictive=refitted_predictive)

    return refit


def get_input_coding(fit: Fit) -> InputCoding:
    """Return the input coding of a `fit` of a user-defined model."""
    assert isinstance(fit.predictive, CustomModelPredictive)
    return fit.predictive.coding


def _compile_model(model: pm.Model) -> Any:
    return nuts.compile_model(model, [variable.name for variable in find_parameters(model)])


def _sample_predictive(
    config: FitConfig,
    model: pm.Model,
    compiled_model: Any,
    density: RowDensity,
    coding: InputCoding,
    dirichlet: DirichletProportions,
    monte_carlo: MonteCarlo,
    *,
    verbose: bool,
) -> CustomModelPredictive:
    n_chains, chain_length = monte_carlo.n_chains, monte_carlo.chain_length
    draws, stats = nuts.sample_nuts(
        compiled_model,
        n_chains,
        chain_length,
        config.seed,
        show_progress=verbose,
        tune=DEFAULT_CHAIN_LENGTH,  # an arbitrary model needs more warm-up than the whitened built-in models
        target_accept=config.target_accept,
    )
    variables = {
        name: LabeledDraws(
            draws[name].values.reshape(n_chains * chain_length, *draws[name].shape[2:]),
            {str(dim): draws[dim].values for dim in draws[name].dims[2:]},
        )
        for name in (variable.name for variable in find_parameters(model))
    }
    series = np.concatenate(
        [draws[rv.name].values.reshape(n_chains, chain_length, -1) for rv in model.free_RVs], axis=-1
    )
    run = SamplerRun(stats, compute_diagnostics(series, stats["diverging"]))
    if verbose:
        run.diagnostics.warn_if_not_converged(
            "Refit with a larger value of draws or target_accept, or reparameterize the model."
        )
    log_proportions = _compute_log_proportions(density, variables, model["X"].get_value()[:1], dirichlet)
    posterior = CustomModelPosterior(variables=variables, run=run, monte_carlo=monte_carlo)
    return CustomModelPredictive(posterior, density, coding, log_proportions)


def _compute_log_proportions(
    density: RowDensity, variables: dict[str, LabeledDraws], row: Array, dirichlet: DirichletProportions
) -> Array:
    """Return log E[p(y = k)] from the model's label term, or the training proportions if it depends on X."""
    if not density.observes_label:
        return np.zeros(len(dirichlet.counts))
    draws = {name: variable.values for name, variable in variables.items()}
    label_terms = np.vstack([density(row, k, draws).label_term for k in range(len(dirichlet.counts))])
    return log_softmax(logsumexp(label_terms, axis=1)) if label_terms.any() else np.log(dirichlet.mean)

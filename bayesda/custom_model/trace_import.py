"""Import the posterior draws of a user-defined PyMC model."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from bayesda.custom_model.trace_checks import (
    FLOAT32_TOLERANCE,
    UNSUPPORTED_MODEL_ADVICE,
    get_trace_variables,
    validate_likelihood,
)
from bayesda.dataset.passes import profile_dataset
from bayesda.dataset.source import InMemorySource
from bayesda.distributions.conditional_means import ConditionalMeans
from bayesda.distributions.gaussian import GaussianDraws
from bayesda.inference.fit import Assessment, Fit
from bayesda.latent.student_t import StudentTModel
from bayesda.latent.training_data import fit_latent_variables
from bayesda.plan import WELL_CONDITIONED_ROWS_PER_FEATURE, InferencePlan
from bayesda.posterior.monte_carlo import MonteCarlo
from bayesda.posterior.parameters import ParameterPosterior
from bayesda.posterior.sampled import SampledPosterior
from bayesda.predictive.construction import build_predictive
from bayesda.priors.proportions import DirichletProportions, FixedProportions, SampledProportions
from bayesda.samplers.diagnostics import SamplerRun, compute_diagnostics, extract_parameter_series
from bayesda.statistics.feature_space import DenseSpace, FeatureSpace, StandardizedStatistics
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import Statistics, rotate_to_principal_axes
from bayesda.tables.classes import Classes, find_class_indices
from bayesda.tables.columns import Columns
from bayesda.tables.labels import get_declared_order
from bayesda.tables.table import read_table
from bayesda.utils.arrays import Array
from bayesda.utils.messages import format_names
from bayesda.validation.assumptions import AssumptionViolations, find_assumption_violations

# No prior moves the mean of a class with enough rows by this many within-class sd plus this many posterior sd.
_MAX_OFFSET_SDS, _MAX_OFFSET_POSTERIOR_SDS = 3, 6


class _TraceVariables(NamedTuple):
    """The model parameters in a trace. The leading dimensions of each are chain, draw and, if present, class."""

    mu: xr.DataArray
    sigma: xr.DataArray
    pi: xr.DataArray
    nu: xr.DataArray | None


def import_trace(idata: Any, X: Any, y: Any) -> Fit:
    """Build a `Fit` from the draws in `idata`. See `bayesda.from_posterior`."""
    variables = _find_variables(idata)
    n_chains, chain_length, n_classes, p = variables.mu.shape
    model_labels = _get_coordinates(variables.mu, axis=2)
    feature_names = _get_coordinates(variables.mu, axis=3)
    columns = Columns.from_count(p) if feature_names is None else Columns(tuple(map(str, feature_names)), True, {})
    nu = None if variables.nu is None else variables.nu.values.reshape(n_chains * chain_length, -1).astype(float)
    if nu is not None and not (np.isfinite(nu) & (nu > 0)).all():
        raise ValueError("Every draw of nu must be positive and finite.")
    student_t_model = None if nu is None else StudentTModel(float(np.median(nu)), shared=variables.sigma.ndim == 4)
    statistics, violations, rows = (
        (None, AssumptionViolations(), None) if X is None else _read_rows(X, y, columns, student_t_model)
    )
    if statistics is None:
        labels = np.arange(n_classes) if model_labels is None else np.sort(model_labels)
    elif len(labels := statistics.labels) != n_classes:
        raise ValueError(
            f"The posterior has {n_classes} classes, but y has the {len(labels)} classes {format_names(labels)}. Pass "
            "the training data of the model that was sampled."
        )
    class_order = np.arange(n_classes) if model_labels is None else find_class_indices(labels, model_labels, "y")

    pi = variables.pi.values.reshape(-1, n_classes).take(class_order, axis=1).astype(float)
    if not (pi.min() > 0 and np.allclose(pi.sum(axis=1), 1)):
        raise ValueError("Every draw of the class probabilities pi must be positive, with a sum of 1.")
    space, draws = _standardize_draws(variables, class_order)
    run = _build_sampler_run(idata, draws, [pi, nu], n_chains)
    run.diagnostics.warn_if_not_converged("Sample your model again with more draws, or with a higher target_accept.")
    monte_carlo = MonteCarlo(n_chains=n_chains, chain_length=chain_length, seed=0)
    proportions = SampledProportions(pi) if np.ptp(pi, axis=0).any() else FixedProportions(pi[0])
    if nu is not None:
        nu = nu.take(class_order, axis=1) if nu.shape[1] > 1 else nu
    means = ConditionalMeans.from_draws(draws.mean)
    base = SampledPosterior(draws=draws, means=means, nu=nu, pi=pi, run=run, monte_carlo=monte_carlo)
    posterior = ParameterPosterior(base)
    fit = Fit(
        labels=labels,
        classes=Classes(labels, get_declared_order(y)),
        columns=columns if statistics is None else statistics.columns,
        space=space,
        posterior=posterior,
        predictive=build_predictive(posterior),
        proportions=proportions,
        training_proportions=(
            proportions if statistics is None else DirichletProportions(np.ones(n_classes), statistics.counts)
        ).mean,
        statistics=statistics,
        standardized=None if statistics is None else _standardize_statistics(statistics, space, draws),
        assessment=Assessment(violations=violations),
        plan=InferencePlan("imported"),
        config=None,
    )
    validate_likelihood(idata, fit, rows)
    return fit


def _find_variables(idata: Any) -> _TraceVariables:
    available = get_trace_variables(idata)
    if missing_names := [name for name in ("mu", "Sigma", "pi") if name not in available]:
        raise ValueError(
            f"The posterior lacks {format_names(missing_names)}. from_posterior needs the class means as mu, the "
            "covariance matrices as Sigma and the class probabilities as pi. Add the missing variables to your "
            "model, for example with pm.Deterministic."
        )
    mu = available["mu"].transpose("chain", "draw", ...)
    sigma = available["Sigma"].transpose("chain", "draw", ...)

    def broadcast_to_draws(values: xr.DataArray) -> xr.DataArray:
        broadcast_values = values if "draw" in values.dims else values.expand_dims(chain=mu["chain"], draw=mu["draw"])
        return broadcast_values.transpose("chain", "draw", ...)

    pi, nu = broadcast_to_draws(available["pi"]), broadcast_to_draws(available["nu"]) if "nu" in available else None
    # If the dimensions are named, the last dimension of pi identifies the class dimension of mu and Sigma.
    if mu.ndim == 4 and pi.ndim == 3 and pi.dims[2] in mu.dims:
        mu = mu.transpose("chain", "draw", pi.dims[2], ...)
    if mu.ndim == 4 and mu.dims[2] in sigma.dims:
        sigma = sigma.transpose("chain", "draw", mu.dims[2], ...)
    n_classes, p = mu.shape[2:] if mu.ndim == 4 else (None, None)
    if pi.shape[2:] != (n_classes,) or sigma.shape[2:] not in ((p, p), (n_classes, p, p)):
        raise ValueError(
            "For K classes and p features, a draw must have the shape (K, p) for mu, (p, p) or (K, p, p) for Sigma, "
            f"and (K,) for pi; got {mu.shape[2:]}, {sigma.shape[2:]} and {pi.shape[2:]}."
        )
    if nu is not None and (nu.shape[2:] not in ((), (1,), (n_classes,)) or mu.dims[3] in nu.dims):
        raise ValueError(
            f"nu must be one number, or one for each class, as in pm.MvStudentT; got {nu.dims[2:]}. "
            f"{UNSUPPORTED_MODEL_ADVICE}"
        )
    if "level_effect" in available:
        raise ValueError(
            "The posterior has the variable level_effect, so its model has categorical features, which mu and Sigma "
            f"cannot represent. {UNSUPPORTED_MODEL_ADVICE}"
        )
    return _TraceVariables(mu, sigma, pi, nu)


def _get_coordinates(values: xr.DataArray, axis: int) -> Array | None:
    """Return the coordinates of dimension `axis`, or None if they are ArviZ's default integer indices."""
    index = values.get_index(values.dims[axis])
    return None if index.dtype.kind == "i" and (index == np.arange(len(index))).all() else index.to_numpy()


def _read_rows(
    X: Any, y: Any, model_columns: Columns, student_t_model: StudentTModel | None
) -> tuple[Statistics, AssumptionViolations, Rows]:
    """Read and summarize the model's columns of X, matched by name if both have names and otherwise by position."""
    columns = read_table(X).columns
    column_order = columns.find_input_indices(model_columns)
    columns = columns if column_order is None else columns.take(column_order)
    source = InMemorySource.read(X, y, None, columns)
    profile = profile_dataset(source)
    statistics = profile.statistics
    if statistics.missing is not None or columns.one_hot_levels:
        raise ValueError(
            "X has missing values or a categorical feature with more than two levels, but mu and Sigma describe "
            "complete numeric rows. Pass the table that your model was fitted to."
        )
    rows = source.read_rows(statistics.labels)
    statistics = (
        statistics if student_t_model is None else fit_latent_variables(rows, statistics, student_t_model).statistics
    )
    return (
        rotate_to_principal_axes(statistics),
        find_assumption_violations(profile.get_sampled_rows(statistics.labels), statistics),
        rows,
    )


def _standardize_draws(variables: _TraceVariables, class_order: Array) -> tuple[FeatureSpace, GaussianDraws]:
    """Return the feature space and the standardized draws, with their classes in `class_order`.

    The space is centered on the mean of the class means and scaled by the root of the mean variance.
    """
    n_classes, p = variables.mu.shape[2:]
    mean = variables.mu.values.reshape(-1, n_classes, p).take(class_order, axis=1).astype(float)
    covariance = variables.sigma.values.reshape(len(mean), -1, p, p).astype(float)
    if variables.sigma.ndim == 5:
        covariance = covariance.take(class_order, axis=1)
    variances = np.einsum("sgjj->sgj", covariance)
    if not np.isfinite(mean).all():
        raise ValueError("Every draw of mu must be finite.")
    if not np.allclose(covariance, covariance.mT, rtol=FLOAT32_TOLERANCE, atol=0) or variances.min() <= 0:
        raise ValueError("Sigma must hold covariance matrices, not their Cholesky factors.")
    space = DenseSpace(np.arange(p), mean.mean(axis=(0, 1)), np.sqrt(variances.mean(axis=(0, 1))))
    try:
        factor = np.linalg.cholesky(covariance / np.outer(space.scale, space.scale))
    except np.linalg.LinAlgError as error:
        raise ValueError("Every draw of Sigma must be positive definite.") from error
    return space, GaussianDraws((mean - space.center) / space.scale, np.ascontiguousarray(factor))


def _standardize_statistics(
    statistics: Statistics, space: FeatureSpace, draws: GaussianDraws
) -> StandardizedStatistics:
    means = space.standardize(statistics.means)
    is_far = np.abs(means - draws.mean.mean(axis=0)) > _MAX_OFFSET_SDS + _MAX_OFFSET_POSTERIOR_SDS * draws.mean.std(
        axis=0
    )
    has_enough_rows = statistics.counts > WELL_CONDITIONED_ROWS_PER_FEATURE * space.n_features
    if is_far[has_enough_rows].any():
        raise ValueError(
            "The draws of mu are far from the class means of X. Check that mu and Sigma are in the units of X, and "
            "that their classes are in sorted order."
        )
    scatter = statistics.get_dense_scatter() / np.outer(space.scale, space.scale)
    return StandardizedStatistics(statistics.counts, means, scatter, feature_means=means)


def _build_sampler_run(idata: Any, draws: GaussianDraws, other_draws: list[Array | None], n_chains: int) -> SamplerRun:
    """Compute diagnostics for the trace's means and covariances, and for `other_draws` (S, ...): pi and any nu."""
    group = None if isinstance(idata, xr.Dataset) else idata.get("sample_stats")
    variables = {} if group is None else group.data_vars
    stats = {
        str(name): values.values
        for name, values in variables.items()
        if values.dims == ("chain", "draw") and values.dtype.kind in "biuf"
    }
    other_series = [
        values.reshape(n_chains, len(draws) // n_chains, -1) for values in other_draws if values is not None
    ]
    series = np.concatenate([extract_parameter_series(draws, n_chains), *other_series], axis=-1)
    return SamplerRun(stats, compute_diagnostics(series, stats.get("diverging", np.zeros(1))))

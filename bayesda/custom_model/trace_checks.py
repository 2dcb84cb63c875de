"""Check whether the extra variables of a trace enter its likelihood. Most are hyperparameters, which do not.

A trace does not contain its model. Its log likelihood gives an exact test; without one, only heuristics apply.
"""

import re
from typing import Any

import numpy as np
import xarray as xr

from bayesda.inference.fit import Fit
from bayesda.plan import DATA_DOMINATED_ROWS_PER_FEATURE
from bayesda.predictive.construction import select_class_densities
from bayesda.statistics.rows import Rows
from bayesda.utils.arrays import Array
from bayesda.utils.messages import format_names, warn

UNSUPPORTED_MODEL_ADVICE = (
    "For any other likelihood, use bayesda.PyMCClassifier, which computes the class probabilities from your PyMC model."
)
# The variables that are used for scoring, and the other variables of the built-in models.
_KNOWN_VARIABLE_NAMES = {
    "mu",
    "Sigma",
    "pi",
    "nu",
    "sd",
    "corr",
    "center",
    "global_scale",
    "strength",
    "shift_scale",
    "shift_variance",
    "level_effect",
}
_KNOWN_VARIABLE_NAMES |= {"mu_numbers", "Sigma_numbers"}
# Names that are common for likelihood parameters, but rare for hyperparameters.
_SHAPE_PARAMETER_PATTERN = re.compile(
    r"(nu|df|dof|degrees_of_freedom|skew|skewness|kurtosis|slope|slopes)(\d*|_\w+)", re.I
)
# Number of draws at which the log likelihoods are compared.
_COMPARED_DRAW_COUNT = 20
# Rounding error allowed in a trace sampled in float32: relative for Sigma, and per row for the log likelihood.
FLOAT32_TOLERANCE = 1e-4
# If the data outweigh the prior, the rows' median distance is within this factor of its expectation.
_MISFIT_FACTOR = 1.5


def get_trace_variables(idata: Any) -> dict[str, xr.DataArray]:
    """Return the posterior variables and constant data of `idata` by name."""
    groups = [idata] if isinstance(idata, xr.Dataset) else [idata, idata.get("constant_data"), idata.get("posterior")]
    return {str(name): values for group in groups if group is not None for name, values in group.data_vars.items()}


def validate_likelihood(idata: Any, fit: Fit, rows: Rows | None) -> None:
    """Raise ValueError if the trace's likelihood differs from that of `fit`, and warn if this is undetermined."""
    variables = get_trace_variables(idata)
    family = "Gaussian" if fit.posterior.nu is None else "Student t"
    unknown_names = [
        name for name, values in variables.items() if "draw" in values.dims and not _is_known_variable(name, variables)
    ]
    group = None if isinstance(idata, xr.Dataset) else idata.get("log_likelihood")
    if rows is not None and group is not None and group.data_vars:
        if not _matches_log_likelihood(fit, rows, list(group.data_vars.values())):
            raise ValueError(
                f"In idata, the log likelihood is not that of X and y under {family} classes with its mu and Sigma"
                f"{f', so one of {format_names(unknown_names)} may change the density' if unknown_names else ''}. "
                f"{UNSUPPORTED_MODEL_ADVICE}"
            )
        return
    confirmation_advice = (
        "If these variables are only hyperparameters, remove them from the posterior, or call "
        "pm.compute_log_likelihood(idata) and pass X and y so that the likelihood can be verified."
    )
    if shape_names := [name for name in variables if name != "nu" and _SHAPE_PARAMETER_PATTERN.fullmatch(name)]:
        raise ValueError(
            f"The names of the posterior variables suggest that {format_names(shape_names)} change the density, but "
            f"from_posterior uses only mu, Sigma, pi and nu. {UNSUPPORTED_MODEL_ADVICE} {confirmation_advice}"
        )
    if unknown_names and rows is not None and _has_distance_misfit(fit, rows):
        raise ValueError(
            f"The rows are not distributed as {family} classes with this mu and Sigma, so one of "
            f"{format_names(unknown_names)} seems to change the density. "
            f"{UNSUPPORTED_MODEL_ADVICE} {confirmation_advice}"
        )
    if unknown_names:
        warn(
            f"from_posterior treats the classes as {family}, and computes their densities without "
            f"{format_names(unknown_names)}. The predictions are wrong if any of these variables enters the "
            f"likelihood. {UNSUPPORTED_MODEL_ADVICE} {confirmation_advice}",
            UserWarning,
        )


def _is_known_variable(name: str, variables: dict[str, xr.DataArray]) -> bool:
    """Return whether `name` is a built-in variable or one of the three variables of an `LKJCholeskyCov`."""
    stem = name.removesuffix("_corr").removesuffix("_stds")
    return name in _KNOWN_VARIABLE_NAMES or {stem, f"{stem}_corr", f"{stem}_stds"} <= variables.keys()


def _compute_true_class_log_densities(fit: Fit, rows: Rows, draw_indices: Array) -> Array:
    """Return each row's log density (n, S) under its true class, up to a constant."""
    log_density = select_class_densities(fit.posterior, draw_indices).compute_log_density(fit.space.embed(rows.values))
    return log_density[rows.codes, np.arange(len(rows))]


def _matches_log_likelihood(fit: Fit, rows: Rows, terms: list[xr.DataArray]) -> bool:
    """Return whether `terms` sum to the log likelihood of `fit` up to a constant, with or without the labels."""
    draw_indices = fit.posterior.monte_carlo.order[:_COMPARED_DRAW_COUNT]
    n_draws = fit.posterior.monte_carlo.n_draws
    trace_total = sum(
        term.transpose("chain", "draw", ...).values.reshape(n_draws, -1)[draw_indices].sum(axis=1) for term in terms
    )
    feature_total = _compute_true_class_log_densities(fit, rows, draw_indices).sum(axis=0)
    label_total = np.log(fit.pi_draws[draw_indices]) @ np.bincount(rows.codes, minlength=len(fit.labels))
    return any(
        np.std(trace_total - fit_total) < FLOAT32_TOLERANCE * len(rows)
        for fit_total in (feature_total, feature_total + label_total)
    )


def _has_distance_misfit(fit: Fit, rows: Rows) -> bool:
    """Return whether the rows are much closer to or farther from their class means than the model predicts.

    Under the model, their median tail probability is 1/2.
    """
    from scipy import stats

    p = fit.space.n_features
    if len(rows) < DATA_DOMINATED_ROWS_PER_FEATURE * max(p, len(fit.labels)):
        return False
    tail_probabilities = fit.predictive.compute_tail_probability(fit.space.embed(rows.values))[
        rows.codes, np.arange(len(rows))
    ]
    ratio = stats.chi2.isf(np.median(tail_probabilities), p) / stats.chi2.median(p)
    return not 1 / _MISFIT_FACTOR < ratio < _MISFIT_FACTOR

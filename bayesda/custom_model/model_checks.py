"""Validate that a PyMC model can score each new row independently. No check compiles the model."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pymc.initial_point import make_initial_point_fn
from pytensor.graph.traversal import ancestors

from bayesda.distributions.pymc_row_density import (
    RowDensity,
    build_log_density_terms,
    depends_on,
    find_parameters,
    find_row_dims,
    make_input,
)
from bayesda.utils.arrays import Array
from bayesda.utils.constants import SMALL_SAMPLE_ROW_COUNT
from bayesda.utils.messages import format_names
from bayesda.utils.precision import use_float64

_DATA_CONTAINER_ADVICE = (
    'Start the model with X, y = pm.Data("X", X), pm.Data("y", y), and use only those containers for the rows.'
)
_LOG_DENSITY_TOLERANCE = 1e-6


def validate_model_structure(model: Any, X: Array, y: Array) -> None:
    """Validate the type, data containers and free variables of `model`, without evaluating it."""
    if not isinstance(model, pm.Model):
        raise TypeError(f"build must return a pm.Model; got {type(model).__name__}. End it with `return model`.")
    data_variables = {data.name: data for data in model.data_vars}
    if missing_names := [name for name in ("X", "y") if name not in data_variables]:
        raise ValueError(
            f"The model has no pm.Data named {format_names(missing_names)}, so it cannot score new rows. Its pm.Data "
            f"containers are: {format_names(data_variables) or 'none'}. {_DATA_CONTAINER_ADVICE} Use another name, "
            "such as 'label', for the observed labels."
        )
    for name, expected in (("X", X), ("y", y)):
        if not np.array_equal(data_variables[name].get_value(), expected):
            raise ValueError(
                f'pm.Data("{name}") must hold the unchanged argument {name} of build, because new rows replace it. '
                "Select or transform the columns afterward, inside the model."
            )
    if not model.free_RVs:
        raise ValueError(
            "The model has no free variable, so there is nothing to estimate. Add a parameter with a prior."
        )
    if discrete_names := [rv.name for rv in model.free_RVs if rv.dtype[:5] != "float"]:
        raise ValueError(
            f"The free variable {format_names(discrete_names)} is discrete, so the NUTS sampler cannot sample it. "
            "Marginalize it, for example with pm.Mixture."
        )


@use_float64()
def build_validated_density(model: pm.Model, X: Array, y: Array) -> RowDensity:
    """Return the model's row density, after checking that it matches the model and is independent of the batch."""
    point = _make_jittered_point(model)
    inputs = {variable: make_input(variable) for variable in find_parameters(model)}
    terms = build_log_density_terms(model, inputs)
    evaluate = pytensor.function(
        list(inputs.values()), list(terms.values()), mode="FAST_COMPILE", on_unused_input="ignore"
    )
    with np.errstate(all="ignore"):
        values = dict(zip(terms, evaluate(*(point[variable.name] for variable in inputs)), strict=True))
    row_term_names = [name for name, term in terms.items() if depends_on([term], [model["X"], model["y"]], [])]
    _validate_terms(model, terms, values, row_term_names, len(X))

    density = RowDensity.from_model(model)
    # Score a few rows again, in reverse order, to check that a row's density is independent of its batch.
    batch_indices = np.arange(len(X))[::-1][: min(SMALL_SAMPLE_ROW_COUNT, len(X) - 1)]
    try:
        full_log_joint = np.array([np.add(*density.evaluate_at_point(X, k, point)) for k in range(y.max() + 1)])
        batch_log_joint = np.array(
            [np.add(*density.evaluate_at_point(X[batch_indices], k, point)) for k in range(y.max() + 1)]
        )
    except (ValueError, IndexError, AssertionError, TypeError) as error:
        raise ValueError(_describe_row_dependence(model, terms, values, row_term_names, point, len(X))) from error
    model_log_likelihood = sum(values[name].sum() for name in row_term_names)
    if not (
        np.allclose(batch_log_joint, full_log_joint[:, batch_indices], atol=_LOG_DENSITY_TOLERANCE)
        and np.allclose(full_log_joint[y, np.arange(len(y))].sum(), model_log_likelihood)
    ):
        raise ValueError(_describe_row_dependence(model, terms, values, row_term_names, point, len(X)))
    return density


def _make_jittered_point(model: pm.Model) -> dict[str, Array]:
    """Return parameter values, jittered so that no symmetry masks an error."""
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        initial_point = make_initial_point_fn(model=model, jitter_rvs=set(model.free_RVs), return_transformed=False)(0)
    parameters, inputs = find_parameters(model), {rv: rv.type() for rv in model.free_RVs}
    evaluate = pytensor.function(
        list(inputs.values()), parameters, givens=inputs, mode="FAST_COMPILE", on_unused_input="ignore"
    )
    values = evaluate(*(initial_point[rv.name] for rv in inputs))
    return {variable.name: value for variable, value in zip(parameters, values, strict=True)}


def _validate_terms(
    model: pm.Model, terms: dict[str, Any], values: dict[str, Array], row_term_names: list[str], n_rows: int
) -> None:
    observed = {rv.name: model.rvs_to_values[rv] for rv in model.observed_RVs}
    constant_names = [name for name, value in observed.items() if not depends_on([value], [model["X"], model["y"]], [])]
    if unlinked_names := [name for name in constant_names if name in row_term_names or n_rows in values[name].shape]:
        raise ValueError(
            f"The observed value of {format_names(unlinked_names)} does not come from pm.Data X or y. "
            f"{_DATA_CONTAINER_ADVICE}"
        )
    if not depends_on(list(terms.values()), [model["X"]], []):
        raise ValueError(
            f"No observed variable depends on X, so rows carry no class information. {_DATA_CONTAINER_ADVICE}"
        )
    if undefined_names := [name for name in row_term_names if np.isnan(values[name]).any()]:
        raise ValueError(
            f"The density of {format_names(undefined_names)} is undefined for some training rows. Check X for a "
            "non-integer value in a count column, or a value outside the domain of a transform."
        )


def _describe_row_dependence(
    model: pm.Model,
    terms: dict[str, Any],
    values: dict[str, Array],
    row_term_names: list[str],
    point: dict[str, Array],
    n_rows: int,
) -> str:
    ancestor_variables = set(ancestors([model[name] for name in row_term_names]))
    row_inputs = [model["X"], model["y"], *(model.dim_lengths[dim] for dim in find_row_dims(model))]
    latent_variables = [rv for rv in model.free_RVs if rv in ancestor_variables and n_rows in point[rv.name].shape]
    if latent_variables:
        per_row_variables = [rv for rv in latent_variables if depends_on([rv], row_inputs, [])] or latent_variables
        return (
            f"{format_names(rv.name for rv in per_row_variables)} has a value for each row, "
            "which a new row would lack. Marginalize it: use pm.StudentT for a per-row scale, "
            "pm.NegativeBinomial for a per-row rate, or pm.Mixture."
        )
    other_data = [data for data in model.data_vars if data in ancestor_variables and data.name not in ("X", "y")]
    if per_row_names := [data.name for data in other_data if n_rows in data.get_value().shape]:
        return (
            f"{format_names(per_row_names)} holds data for each row, which a new row would lack. Make it a column of X."
        )
    if scalar_names := [name for name in row_term_names if not values[name].ndim]:
        return (
            f"The log density term {format_names(scalar_names)} is summed over the rows, but it must have one value "
            "for each row. Remove the sum."
        )
    return (
        "In the model that build returns, a row's density depends on the other rows or on how many there are, so a "
        "new row cannot be scored. Take sizes from the pm.Data container (shape=X.shape), keep the rows on the first "
        "axis, and compute any mean or standard deviation from the NumPy array instead of the container."
    )

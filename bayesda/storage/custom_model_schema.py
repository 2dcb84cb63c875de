"""The document section for the posterior of a `PyMCClassifier`. See `schema.py`.

The file contains neither code nor rows, so loading rebuilds the density by calling the user's `build` on synthetic
rows. With the saved draws and constants substituted, that density must reproduce the scores recorded at saving.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesda.dataset.source import InMemorySource
from bayesda.inference.fit import Fit
from bayesda.posterior.monte_carlo import MonteCarlo
from bayesda.posterior.sampled import CustomModelPosterior
from bayesda.predictive.custom_model import CustomModelPredictive
from bayesda.priors.means import LabeledDraws
from bayesda.samplers.diagnostics import SamplerRun
from bayesda.statistics.input_coding import InputCoding
from bayesda.storage.document import Document
from bayesda.storage.values import read_array, write_array
from bayesda.tables.columns import Columns
from bayesda.utils.arrays import Array
from bayesda.utils.messages import warn

if TYPE_CHECKING:
    from bayesda.distributions.pymc_row_density import RowDensity

_ROWS_REQUIRED_MESSAGE = (
    "build computes a value from the training rows and uses it in the likelihood, so loading needs them: call "
    "bayesda.load(path, build, X, y). To avoid that, wrap the value in pm.Data, which is saved."
)


class RebuildError(Exception):
    """The file is valid, but the `RebuildInputs` do not reproduce its model."""


@dataclass(frozen=True)
class RebuildInputs:
    """The user's inputs for loading a PyMCClassifier: `build`, and the training data if `build` needs them."""

    build: Callable[..., Any] | None = None
    X: Any = None
    y: Any = None


def write_custom_model(predictive: CustomModelPredictive) -> Document:
    """Serialize the draws, constants and input coding of a custom model, without its sampler statistics."""
    coding, point = predictive.coding, _get_first_draw(predictive.posterior.variables)
    return {
        "kind": "own_model",
        "variables": [
            {
                "name": name,
                "draws": variable.values,
                "dims": [{"name": dim, "coords": write_array(coords)} for dim, coords in variable.coords.items()],
            }
            for name, variable in predictive.posterior.variables.items()
        ],
        "constants": [
            {"name": name, "value": write_array(np.asarray(value))}
            for name, value in predictive.density.constants.items()
        ],
        "log_shares": predictive.log_proportions,
        "coding": {
            "scale": coding.scale,
            "integer": coding.is_integer,
            "ranges": coding.ranges,
            "whole": coding.is_integer_column * 1,
        },
        "stand_in_scores": _score_synthetic_rows(predictive.density, coding, len(predictive.log_proportions), point),
    }


def read_custom_model(
    section: Document,
    run: SamplerRun,
    monte_carlo: MonteCarlo,
    columns: Columns,
    labels: Array,
    rebuild_inputs: RebuildInputs,
) -> CustomModelPredictive:
    """Invert `write_custom_model`. Raise RebuildError if `rebuild_inputs` do not reproduce the saved density."""
    coding_section = section["coding"]
    coding = InputCoding(
        columns,
        coding_section["scale"],
        coding_section["integer"],
        coding_section["ranges"],
        coding_section["whole"].astype(bool),
    )
    variables = {
        entry["name"]: LabeledDraws(entry["draws"], {dim["name"]: read_array(dim["coords"]) for dim in entry["dims"]})
        for entry in section["variables"]
    }
    constants = {entry["name"]: read_array(entry["value"]) for entry in section["constants"]}
    density = _rebuild_density(
        rebuild_inputs, coding, labels, constants, _get_first_draw(variables), section["stand_in_scores"]
    )
    posterior = CustomModelPosterior(variables=variables, run=run, monte_carlo=monte_carlo)
    return CustomModelPredictive(posterior, density, coding, section["log_shares"])


def warn_if_loading_needs_rows(fit: Fit) -> None:
    """Rebuild the density as `load` will, and warn while the user still has the rows if that needs them."""
    if fit.config is None or not isinstance(predictive := fit.predictive, CustomModelPredictive):
        return
    build, labels = fit.config.build, fit.labels
    coding, point = predictive.coding, _get_first_draw(predictive.posterior.variables)
    saved_scores = _score_synthetic_rows(predictive.density, coding, len(labels), point)
    try:
        _rebuild_density(RebuildInputs(build), coding, labels, predictive.density.constants, point, saved_scores)
    except RebuildError:
        warn(f"The model was saved, but {_ROWS_REQUIRED_MESSAGE}", UserWarning)


def _get_first_draw(variables: dict[str, LabeledDraws]) -> dict[str, Array]:
    return {name: variable.values[0] for name, variable in variables.items()}


def _score_synthetic_rows(density: RowDensity, coding: InputCoding, n_classes: int, point: dict[str, Array]) -> Array:
    X = coding.generate_synthetic_rows(n_classes)[0][:32]
    return np.array([np.add(*density.evaluate_at_point(X, k, point)) for k in range(n_classes)])


def _rebuild_density(
    rebuild_inputs: RebuildInputs,
    coding: InputCoding,
    labels: Array,
    constants: dict[str, Array],
    point: dict[str, Array],
    saved_scores: Array,
) -> RowDensity:
    from bayesda.custom_model.fitting import build_labeled_model, build_model_from_rows
    from bayesda.distributions.pymc_row_density import RowDensity

    if rebuild_inputs.build is None:
        raise RebuildError(
            "This file holds a PyMCClassifier's draws, but no code. Pass the function that it was fitted with: "
            "bayesda.load(path, build)."
        )
    advice = (
        "Either the model was fitted with another function, or " + _ROWS_REQUIRED_MESSAGE
        if rebuild_inputs.X is None
        else "Check that build, X and y are those with which the model was fitted."
    )
    try:
        if rebuild_inputs.X is None:
            model = build_labeled_model(
                rebuild_inputs.build, coding, labels, *coding.generate_synthetic_rows(len(labels))
            )
        else:
            rows = InMemorySource.read(rebuild_inputs.X, rebuild_inputs.y, None, coding.columns).read_rows(labels)
            model = build_model_from_rows(rebuild_inputs.build, coding, labels, rows)
        for name, value in constants.items():
            model[name].set_value(value)
        density = RowDensity.from_model(model)
        rebuilt_scores = _score_synthetic_rows(density, coding, len(labels), point)
    except Exception as error:  # the user's code may raise anything
        raise RebuildError(f"build does not reproduce the saved model ({error!r}). {advice}") from error
    is_verifiable = np.isfinite(saved_scores).any() or rebuild_inputs.X is not None
    if not (is_verifiable and np.allclose(rebuilt_scores, saved_scores, rtol=1e-7, atol=1e-7, equal_nan=True)):
        raise RebuildError(f"build defines a different density from the one that was saved. {advice}")
    return density

"""Loading of files from every format version. Never regenerate the files: they represent those that users have."""

import inspect
import json
import re
import sys
from dataclasses import is_dataclass, replace
from decimal import Decimal
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayesda
from bayesda.scoring.projection import Projection
from tests.storage.saved_reports import compute_predictions, compute_reports, make_test_rows

SAVED_DIRECTORY = Path(__file__).parent.parent / "saved"
parametrize_saved_files = pytest.mark.parametrize("name", sorted(path.stem for path in SAVED_DIRECTORY.glob("*.nc")))
pytestmark = pytest.mark.filterwarnings("ignore::bayesda.MonteCarloWarning")


@pytest.mark.parametrize("name", ["sampled", "conjugate", "jeffreys", "stack", "wide", "external"])
def test_load_version_1_reproduces_predictions(name):
    model, expected = (
        bayesda.load(SAVED_DIRECTORY / f"v1-{name}.nc"),
        pd.read_json(SAVED_DIRECTORY / "v1-expected.json")[name],
    )
    X_test = pd.DataFrame(expected["rows"], columns=model.feature_names_in_)
    assert model.classes_.tolist() == expected["classes"]
    assert_allclose(model.predict_proba(X_test), expected["proba"], atol=1e-8)
    assert_allclose(model.means_, expected["means"], atol=1e-8)
    assert model.statistics_.counts.tolist() == expected["counts"]


def assert_intervals_overlap(actual, recorded):
    assert (actual.reshape(-1, 2)[:, 0] <= recorded.reshape(-1, 2)[:, 1]).all()
    assert (actual.reshape(-1, 2)[:, 1] >= recorded.reshape(-1, 2)[:, 0]).all()


def assert_same_ratio_and_no_smaller_error(actual, recorded):
    assert_allclose(actual[::2], recorded[::2], rtol=1e-6, atol=1e-8)
    assert (actual[1::2] >= recorded[1::2] * (1 - 1e-6)).all()


def assert_separation_covers_recorded_estimate(actual, recorded):
    (_, lower, upper, plugin), (recorded_estimate, _, _, recorded_plugin) = (
        actual.reshape(-1, 4).T,
        recorded.reshape(-1, 4).T,
    )
    assert_allclose(plugin, recorded_plugin, rtol=1e-6)
    assert not ((recorded_estimate < lower) | (recorded_estimate > upper)).any()


def compute_transform_error(model):
    """Return the standard error of the difference between `transform` under two seeds."""
    fit, scores = model._fit, []
    for seed in range(20):
        base = replace(fit.posterior.base, monte_carlo=replace(fit.posterior.monte_carlo, seed=seed))
        posterior = replace(fit.posterior, base=base)
        projection = Projection.from_fit(replace(fit, posterior=posterior), fit.n_components)
        scores.append(projection.apply(fit.space.embed(make_test_rows(model).to_numpy())).ravel())
    return np.sqrt(2) * np.std(scores, axis=0, ddof=1)


# Reports that versions 1 and 2 computed incorrectly, and the weaker assertions that apply to them.
REVISED_REPORT_ASSERTIONS = {
    "interval": assert_intervals_overlap,
    "ratio": assert_same_ratio_and_no_smaller_error,
    "separation": assert_separation_covers_recorded_estimate,
}


# Models whose `error_rate` learns their hyperparameters again in each simulated fold.
LEARNED_PRIORS = {"v1-unskewed", "v1-wide", "v2-conjugate", "v2-unskewed", "v3-centres", "v3-horseshoe"}


@parametrize_saved_files
def test_load_reproduces_recorded_reports(name, tmp_path):
    expected = json.loads((SAVED_DIRECTORY / f"{name[:2]}-reports.json").read_text())[name[3:]]
    model = bayesda.load(SAVED_DIRECTORY / f"{name}.nc")
    model.save(tmp_path / "again.nc")
    for loaded in (model, bayesda.load(tmp_path / "again.nc")):
        for report, values in compute_reports(loaded).items():
            if name < "v3" and report in REVISED_REPORT_ASSERTIONS:
                REVISED_REPORT_ASSERTIONS[report](np.array(values), np.array(expected[report]))
            elif report == "error" and name < "v4" and (model.statistics_.columns.levels or name in LEARNED_PRIORS):
                assert_intervals_overlap(
                    np.array(values[1:]), np.array(expected[report][:1] * 2)
                )  # refits use today's categorical model and hyperparameters
            elif report == "error" and name.endswith(("-sampled", "v1-stack")):  # refits use current code
                assert_allclose(values, expected[report], atol=0.02)
            elif name == "v1-wide-stack" and report in ("transform", "features"):
                # Its draws follow eigenvectors that the file lacks. Their eigenvalues are tied, so they vary with the
                # processor, and the draws are another sample from the same distribution: allow 4 standard errors.
                assert_allclose(values, expected[report], rtol=0.04, atol=0.2 * (report == "features"))
            elif (name, report) == ("v1-wide-stack", "mu"):  # likewise, the recorded value is one posterior draw
                draws = loaded.idata_.posterior["mu"].values[..., :4].reshape(-1, len(values))
                assert (abs(draws.mean(axis=0) - expected[report]) < 4 * draws.std(axis=0)).all()
            elif (name, report) == ("v1-wide", "transform"):
                # It averages draws along eigenvectors whose signs vary with the processor, so compare it with the
                # Monte Carlo error of that average.
                assert (abs(np.subtract(values, expected[report])) < 4 * compute_transform_error(loaded)).all()
            elif (name, report) == ("v1-pymc-scales", "error"):  # 0.1.0 left each row out of the class proportions
                assert expected[report][1] < values[0] < expected[report][0]
            else:
                assert_allclose(values, expected[report], rtol=1e-6, atol=1e-8, err_msg=report)


# Where the recorded summaries, whose wording is frozen, state each field.
RECORDED_FIELD_PATTERNS = {
    "class_count": r"(\d+) classes",
    "feature_count": r"(\d+) features,",
    "row_count": r"features, (?:weighted rows with an effective sample size of )?(\d+)",
    "effective_row_count": r"all are worth (\d+)",
    "nu": r"nu about ([\d.]+)",
    "covariance_prior__eta": r"eta=([\d.]+)",
    "covariance_prior__ridge": r"ridge=([\d.]+)",
    "covariance_prior__sd__sigma": r"sigma=([\d.]+)",
    "min_shrinkage": r"InverseWishart, worth ([\d.e+]+)",
    "max_shrinkage": r"InverseWishart, worth \S+ to ([\d.e+]+)",
    "mean_prior__scale": r"scale=([\d.]+)",
    "mean_prior__strength": r"(?:strength=|means: normal .* worth )([\d.]+)",
} | {name: rf"{name} ([\d.]+):" for name in ("pooling", "shrinkage", "heavy_tails", "unskewed", "temperature")}


def get_field(model, name):
    """Return the value of a key of `RECORDED_FIELD_PATTERNS` from the public attributes of `model`."""
    match name:
        case "class_count":
            return np.count_nonzero(model.priors_)
        case "feature_count":
            return model.n_features_in_ - len(model.dropped_features_)
        case "row_count":
            return model.summary().classes["rows"].sum()
        case "effective_row_count":
            return model.statistics_.counts.sum()
        case "nu":
            return model.idata_.posterior["nu"].median().item()
        case "min_shrinkage" | "max_shrinkage":
            shrinkage = pd.Series(model.prior_["covariance_prior"].shrinkage)  # QDA has one for each class.
            return shrinkage.min() if name == "min_shrinkage" else shrinkage.max()
        case _ if "__" in name:
            prior_name, *attribute_names = name.split("__")
            return reduce(getattr, attribute_names, model.prior_[prior_name])
        case _:
            return model.learned_.loc[name, "value"]


@parametrize_saved_files
def test_load_restores_fields_stated_in_recorded_summary(name, tmp_path):
    recorded = json.loads((SAVED_DIRECTORY / f"{name[:2]}-reports.json").read_text())[name[3:]]
    text = f"{recorded['title']}\n{recorded['described_priors']}"
    bayesda.load(SAVED_DIRECTORY / f"{name}.nc").save(tmp_path / "again.nc")
    for model in map(bayesda.load, (SAVED_DIRECTORY / f"{name}.nc", tmp_path / "again.nc")):
        assert isinstance(model, getattr(bayesda, text.partition(":")[0]))
        assert model.dropped_features_ == re.findall(r"redundant: '(\w+)'", text)
        if prior_names := re.findall(r"LKJ|InverseWishart|Jeffreys|Horseshoe", text):
            assert set(prior_names) <= {type(prior).__name__ for prior in model.prior_.values()}
            if "Dirichlet(1)" in text:
                assert set(model.prior_["proportion_prior"].concentration.values()) == {1}
        for field_name, pattern in RECORDED_FIELD_PATTERNS.items():
            if match := re.search(pattern, text):
                rounding_error = 0.5 * 10.0 ** Decimal(match[1]).as_tuple().exponent
                assert_allclose(get_field(model, field_name), float(match[1]), atol=rounding_error, err_msg=field_name)


def double_numbers(value):
    """Return `value` with every number doubled, inside tuples and arrays too, or `value` itself if it has none."""
    if type(value) in (int, float) or (isinstance(value, np.ndarray | np.number) and value.dtype.kind in "if"):
        return 2 * value
    if type(value) is tuple and any(double_numbers(item) is not item for item in value):
        return tuple(map(double_numbers, value))
    return value


def is_internal_dataclass(value):
    has_constructor = inspect.isclass(value) and inspect.isfunction(vars(value).get("__init__"))
    return has_constructor and is_dataclass(value) and value.__name__ not in bayesda.__all__


def double_constants(module, monkeypatch):
    """Double the module's numeric constants and its dataclasses' defaults. Return the types of the changed values."""
    changed_types = []
    for name, value in list(vars(module).items()):
        if name.isupper() and name not in {"LOG_2PI", "FORMAT_VERSION"} and double_numbers(value) is not value:
            monkeypatch.setattr(module, name, double_numbers(value))
            changed_types.append(type(value))
        elif is_internal_dataclass(value) and value.__module__ == module.__name__:
            constructor = value.__init__
            keyword_defaults = {key: double_numbers(item) for key, item in (constructor.__kwdefaults__ or {}).items()}
            monkeypatch.setattr(constructor, "__kwdefaults__", keyword_defaults)
            monkeypatch.setattr(constructor, "__defaults__", double_numbers(constructor.__defaults__))
    return changed_types


@parametrize_saved_files
def test_loaded_model_predictions_are_independent_of_constants(name, monkeypatch):
    """Numba compiles the constants of `kernels` in, so only the recorded predictions can detect a change to those."""
    expected = compute_predictions(bayesda.load(SAVED_DIRECTORY / f"{name}.nc"))
    changed_types = set()
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("bayesda.") and not module_name.startswith("bayesda.kernels"):
            changed_types.update(double_constants(module, monkeypatch))
    assert changed_types >= {int, float, tuple, np.ndarray}
    for report, values in compute_predictions(bayesda.load(SAVED_DIRECTORY / f"{name}.nc")).items():
        assert_array_equal(values, np.array(expected[report]), err_msg=report)

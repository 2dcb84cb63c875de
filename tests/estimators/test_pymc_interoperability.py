"""PyMC features that change how a `PyMCClassifier` reads its model: dtypes, parameter checks and `pymc.dims`."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

import bayesda
from bayesda import PyMCClassifier
from bayesda.distributions.pymc_row_density import RowDensity
from tests.datasets import LDA

Y = np.arange(30) % 2
X = np.random.default_rng(0).normal(1.5 * Y)[:, None]


def build_normal_model(X, y):
    with pm.Model() as model:
        X, y = pm.Data("X", X), pm.Data("y", y)
        pm.Normal("x", pm.Normal("mu", 0, 3, shape=2)[y], 1, observed=X[:, 0])
    return model


def build_dims_model(X, y):
    with pm.Model(coords={"obs": range(len(y)), "class": range(2), "feature": range(1)}) as model:
        X, y = pmd.Data("X", X, dims=("obs", "feature")), pmd.Data("y", y, dims=("obs",))
        means = pmd.Normal("mu", 0, 3, dims=("feature", "class")).isel({"class": y})
        pmd.Normal("x", means, 1, observed=X, dims=("feature", "obs"))
    return model


def build_dose_model(X, y):
    with pm.Model() as model:
        X, y = pm.Data("X", X), pm.Data("y", y)
        pm.Bernoulli("response", pm.Beta("rate", 2, 2, shape=2)[y] * X[:, 0], observed=X[:, 1])
    return model


def compute_exact_probabilities(rows):
    variance = 1 / (15 + 1 / 9)
    means = variance * np.bincount(Y, X[:, 0])
    return softmax(stats.norm.logpdf(rows, means, np.sqrt(1 + variance)), axis=1)


@pytest.mark.slow
@pytest.mark.parametrize(("build", "precision"), [(build_dims_model, "float64"), (build_normal_model, "float32")])
def test_predictive_matches_closed_form(build, precision, tmp_path):
    with pytensor.config.change_flags(floatX=precision):
        model = PyMCClassifier(build, random_state=0).fit(X, Y)
        model.save(tmp_path / "model.nc")
        for estimator in (model, bayesda.load(tmp_path / "model.nc", build)):
            assert_allclose(estimator.predict_proba(X), compute_exact_probabilities(X), atol=0.02)


def test_to_pymc_under_float32_raises():
    for model in (LDA(), PyMCClassifier(build_normal_model)):
        with pytensor.config.change_flags(floatX="float32"), pytest.raises(ValueError, match="floatX is 'float32'"):
            model.to_pymc(X, Y)


def test_training_integers_beyond_int32_are_passed_as_floats():
    values = 3_000_000_000 + np.arange(30)[:, None] ** 2
    assert (PyMCClassifier(build_normal_model).to_pymc(values, Y)["X"].get_value() == values).all()


def test_new_integers_beyond_int32_raise():
    density = RowDensity.from_model(build_normal_model(np.arange(30)[:, None], Y))
    with pytest.raises(ValueError, match=r"3e\+09, which overflows the int32"):
        density.evaluate_at_point(np.array([[3e9]]), 0, {"mu": np.zeros(2)})


def test_invalid_parameter_gives_zero_density_to_that_row_and_draw_only():
    rows = np.array([[0.5, 1], [1.5, 1], [80, 1], [1.5, 0], [0.9, 0]])
    rates = np.array([[0.2, 0.5], [0.9, 0.5], [0.6, 0.5]])
    actual = RowDensity.from_model(build_dose_model(rows, Y[:5]))(rows, 0, {"rate": rates}).feature_term
    expected = stats.bernoulli.logpmf(rows[:, 1:], rows[:, :1] * rates[:, 0])
    assert_allclose(actual, np.where(np.isnan(expected), -np.inf, expected))


@pytest.mark.slow
def test_row_with_invalid_parameter_in_every_class_raises():
    rng = np.random.default_rng(0)
    model = PyMCClassifier(build_dose_model, random_state=0).fit(np.c_[rng.uniform(0.5, 1, 30), X > 0.7], Y)
    with pytest.raises(ValueError, match=r"80\.0, 1\.0 zero likelihood in every class"):
        model.predict_proba([[0.7, 1], [80, 1]])

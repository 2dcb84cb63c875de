"""PyMCClassifier, tested against the closed-form posterior of Poisson counts with a gamma prior."""

import pickle

import h5py
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import bayesda
from bayesda import MonteCarloWarning, PyMCClassifier
from bayesda.custom_model import fitting
from bayesda.custom_model.model_checks import build_validated_density
from tests.datasets import LDA, ignore_convergence_warning

CLASS_INDICES = np.repeat([0, 1], [12, 20])
COUNTS = np.random.default_rng(0).poisson(np.array([[2, 5, 3], [4, 3, 3]])[CLASS_INDICES])
TABLE, LABELS = pd.DataFrame(COUNTS, columns=["a", "b", "c"]), np.array(["owl", "wren"])[CLASS_INDICES]
X_TEST = pd.DataFrame(np.random.default_rng(1).poisson(3.5, (40, 3)), columns=TABLE.columns)


def build_poisson_model(X, y):
    with pm.Model(coords={"obs": range(len(y)), "class": range(2), "feature": range(3)}) as model:
        X, y = pm.Data("X", X, dims=("obs", "feature")), pm.Data("y", y, dims="obs")
        pm.Categorical("label", pm.Dirichlet("pi", np.ones(2)), observed=y, dims="obs")
        rate = pm.Gamma("rate", 2, 0.5, dims=("class", "feature"))
        pm.Poisson("counts", pm.Deterministic("row_rate", rate[y]), observed=X, dims=("obs", "feature"))
    return model


def compute_exact_log_likelihood(rows, X=COUNTS, y=CLASS_INDICES):
    sizes = np.bincount(y)
    distributions = [stats.nbinom(2 + X[y == k].sum(0), (0.5 + n) / (1.5 + n)) for k, n in enumerate(sizes)]
    return np.transpose([distribution.logpmf(rows).sum(1) for distribution in distributions])


LOG_PI = np.log(np.array([13, 21]) / 34)


@pytest.fixture(scope="module")
def model():
    return clone(PyMCClassifier(build_poisson_model, random_state=0)).fit(TABLE, LABELS)


def test_predictions_match_closed_form_predictive(model):
    log_joint = compute_exact_log_likelihood(X_TEST) + LOG_PI
    assert_allclose(model.predict_proba(X_TEST), softmax(log_joint, axis=1), atol=0.02)
    assert_allclose(model.priors_, np.exp(LOG_PI), atol=0.005)
    scores = model.discriminant_scores(X_TEST)
    assert (abs(scores - log_joint) < 4 * scores["mcse"] + 0.01).all()
    assert_allclose(
        model.log_likelihood_ratio(X_TEST, "wren", "owl")["log_ratio"], np.diff(log_joint - LOG_PI)[:, 0], atol=0.12
    )
    assert_allclose(model.predict_proba(X_TEST[7:8]), model.predict_proba(X_TEST)[7:8], atol=1e-9)
    assert model.discriminant_scores(X_TEST[:2], "draws").shape == (4, 1000, 2, 2)
    assert (model.decide(X_TEST, priors={"owl": 1 - 1e-9, "wren": 1e-9}) == "owl").all()


def test_predict_interval_matches_posterior_conditioned_on_row(model):
    rng, row, n = np.random.default_rng(0), X_TEST.to_numpy()[0], 200_000
    rates = np.stack(
        [
            rng.gamma(2 + COUNTS[k == CLASS_INDICES].sum(0), 1 / (0.5 + (k == CLASS_INDICES).sum()), (n, 3))
            for k in range(2)
        ]
    )
    joint = stats.poisson.pmf(row, rates).prod(-1) * rng.dirichlet([13, 21], n).T
    expected = np.quantile(joint[0] / joint.sum(0), [0.055, 0.945], weights=joint.sum(0), method="inverted_cdf")
    assert_allclose(model.predict_interval(X_TEST[:1]).sel(obs=0, label="owl"), expected, atol=0.025)


def test_loo_psis_and_refit_match_closed_form(model, monkeypatch):
    folds = [(COUNTS[[i]], np.delete(COUNTS, i, 0), np.delete(CLASS_INDICES, i)) for i in range(32)]
    expected = softmax(np.vstack([compute_exact_log_likelihood(*fold) for fold in folds]) + LOG_PI, axis=1)
    assert_allclose(model.loo(TABLE, LABELS).proba, expected, atol=0.04)
    monkeypatch.setattr("bayesda.predictive.psis._PROBABILITY_TOLERANCE", 0.005)
    result = model.loo(TABLE, LABELS)
    is_refitted = (result.pointwise["method"] == "refit").to_numpy()
    assert is_refitted.any()
    assert_allclose(result.proba[is_refitted], expected[is_refitted], atol=0.05)


def test_reports_and_pymc_functions_accept_classifier(model):
    assert set(bayesda.compare({"counts": model, "lda": LDA()}, TABLE, LABELS).index) == {"counts", "lda"}
    assert bayesda.evaluate(model, TABLE, LABELS, loo=True).confusion.to_numpy().sum() == 32
    table = model.predict_table(X_TEST)
    assert table.columns.tolist() == ["predicted", "probability", "lower", "upper"]
    assert_allclose(table["probability"], model.predict_proba(X_TEST).max(axis=1))
    with pytest.raises(ValueError, match=r"min_typicality.*PyMCClassifier"):
        model.decide(X_TEST, min_typicality=0.01)
    assert model.error_rate(TABLE, LABELS)["upper"].item() < 0.5
    assert set(model.idata_.posterior.data_vars) == {"pi", "rate"}
    assert model.idata_.posterior["rate"].sel({"class": "owl", "feature": "b"}).mean() > 4
    pymc_model = model.to_pymc(TABLE, LABELS)
    predictive = pm.sample_posterior_predictive(model.idata_, model=pymc_model, progressbar=False, random_seed=0)
    assert_allclose(
        predictive.posterior_predictive["counts"][:, :, :12].mean(axis=(0, 1, 2)), COUNTS[:12].mean(0), atol=0.3
    )
    for call_gaussian_method in (
        lambda: model.discriminant_scores(X_TEST, "plugin"),
        lambda: bayesda.plots.coefficients(model),
    ):
        with pytest.raises(ValueError, match="PyMCClassifier does not have"):
            call_gaussian_method()


@pytest.mark.slow
@ignore_convergence_warning
def test_cross_validation_in_pipeline_succeeds():
    pipeline = make_pipeline(
        FunctionTransformer(np.round), PyMCClassifier(build_poisson_model, draws=300, random_state=0)
    )
    assert cross_val_score(pipeline, COUNTS + 0.1, LABELS, cv=2, error_score="raise").mean() > 0.6


def test_invalid_rows_raise_descriptive_errors(model):
    for row, message in (
        ([1, np.nan, 2], "'b' has missing"),
        ([1, 2.5, 2], "has non-integer values"),
        ([1, -1, 2], "zero likelihood"),
    ):
        with pytest.raises(ValueError, match=message):
            model.predict(pd.DataFrame([row], columns=TABLE.columns))
    with pytest.raises(ValueError, match="non-integer value in a count column"):
        PyMCClassifier(build_poisson_model).fit(COUNTS + 0.5, CLASS_INDICES)


def test_short_chains_and_high_monte_carlo_error_warn():
    with pytest.warns(ConvergenceWarning, match="target_accept"):
        short_chain_model = PyMCClassifier(build_poisson_model, draws=10, random_state=0).fit(COUNTS, CLASS_INDICES)
    with pytest.warns(MonteCarloWarning):
        short_chain_model.predict_proba(4 * X_TEST.to_numpy())


@pytest.mark.filterwarnings("error::UserWarning")
def test_saved_file_requires_build_and_contains_no_rows(model, tmp_path):
    path = tmp_path / "model.nc"
    model.save(path)
    for restored in (bayesda.load(path, build_poisson_model), pickle.loads(pickle.dumps(model))):
        assert_array_equal(restored.predict_proba(X_TEST), model.predict_proba(X_TEST))
        assert restored.idata_.identical(model.idata_)
        assert restored.get_params() == model.get_params()
    with pytest.raises(ValueError, match=r"load\(path, build\)"):
        bayesda.load(path)
    with pytest.raises(ValueError, match="another function"):
        bayesda.load(path, make_build_function(lambda X, y, rate: pm.Normal("x", rate[y], observed=X)))
    with h5py.File(path) as file:
        assert not [
            name
            for group in file.values()
            for name, dataset in group.items()
            if 32 in dataset.shape and "scores" not in name
        ]


def make_build_function(observe, observes_label=True):
    def build(X, y):
        with pm.Model() as model:
            X, y = pm.Data("X", X), pm.Data("y", y)
            if observes_label:
                pm.Categorical("label", pm.Dirichlet("pi", np.ones(2)), observed=y)
            observe(X, y, pm.Gamma("rate", 2, 0.5, shape=(2, 3)))
        return model

    return build


@ignore_convergence_warning
def test_load_data_dependent_constant_requires_training_rows(tmp_path):
    build = make_build_function(
        lambda X, y, rate: pm.Poisson("x", rate[y] * (X.get_value().mean() / 3), observed=X), observes_label=False
    )
    model = PyMCClassifier(build, draws=500, random_state=0).fit(COUNTS, CLASS_INDICES)
    assert_allclose(model.priors_, np.exp(LOG_PI))
    assert_allclose(
        model.predict_proba(X_TEST), softmax(compute_exact_log_likelihood(X_TEST) + LOG_PI, axis=1), atol=0.03
    )
    with pytest.warns(UserWarning, match="loading needs them"):
        model.save(tmp_path / "model.nc")
    with pytest.raises(ValueError, match="loading needs them"):
        bayesda.load(tmp_path / "model.nc", build)
    loaded = bayesda.load(tmp_path / "model.nc", build, COUNTS, CLASS_INDICES)
    assert_array_equal(loaded.predict_proba(X_TEST), model.predict_proba(X_TEST))


INVALID_LIKELIHOODS = {
    "has a value for each row": lambda X, y, rate: pm.Poisson(
        "x", rate[y] * pm.Gamma("row_effect", 2, 2, shape=32)[:, None], observed=X
    ),
    "'row_effect' has a value": lambda X, y, rate: pm.Poisson(
        "x", rate[y] * pm.Gamma("row_effect", 2, 2, shape=X.shape), observed=X
    ),
    "'effort' holds data": lambda X, y, rate: pm.Poisson(
        "x", rate[y] * pm.Data("effort", np.ones(32))[:, None], observed=X
    ),
    "does not come from": lambda X, y, rate: pm.Poisson("x", rate[y], observed=COUNTS),
    "No observed variable depends on X": lambda X, y, rate: None,
    "depends on the other rows": lambda X, y, rate: pm.Normal("x", rate[y], observed=X - X.mean(0)),
    "how many there are": lambda X, y, rate: pm.Poisson("x", rate[y], observed=X, shape=(32, 3)),
    "first axis": lambda X, y, rate: pm.Poisson("x", rate[y].T, observed=X.T),
    "Remove the sum": lambda X, y, rate: pm.Potential("x", pm.logp(pm.Poisson.dist(rate[y]), X).sum()),
    "'switch' is discrete": lambda X, y, rate: pm.Poisson("x", rate[y] + pm.Bernoulli("switch", 0.5), observed=X),
}


@pytest.mark.parametrize("message", INVALID_LIKELIHOODS)
def test_fit_unsupported_model_raises(message):
    with pytest.raises(ValueError, match=message):
        PyMCClassifier(make_build_function(INVALID_LIKELIHOODS[message])).fit(COUNTS, CLASS_INDICES)


def test_fit_invalid_build_function_raises():
    for build, message in (
        (lambda X, y: build_poisson_model(X + 1, y), "must hold the unchanged argument X"),
        (None, "must be a function"),
    ):
        with pytest.raises(ValueError, match=message):
            PyMCClassifier(build).fit(COUNTS, CLASS_INDICES)
    with pytest.raises(TypeError, match="return model"):
        PyMCClassifier(lambda X, y: None).fit(COUNTS, CLASS_INDICES)


def observe_per_class(X, y, rate):
    for k in range(2):
        pm.Poisson(f"x{k}", rate[k], observed=X[pm.math.eq(y, k)])


@pytest.mark.parametrize(
    "observe",
    [
        observe_per_class,
        lambda X, y, rate: pm.Potential("x", pm.logp(pm.Poisson.dist(rate[y]), X)),
        lambda X, y, rate: pm.Poisson("x", rate[pm.modelcontext(None)["label"]], observed=X),
        lambda X, y, rate: [pm.Poisson(f"x{j}", rate[y, j], observed=X[:, j]) for j in range(3)],
        lambda X, y, rate: (
            pm.Poisson("x", rate[y], observed=X),
            pm.Normal("calibration", rate[0, 0], observed=[1.0, 2.0]),
        ),
    ],
)
def test_equivalent_model_definitions_have_same_density(observe):
    density = build_validated_density(make_build_function(observe)(COUNTS, CLASS_INDICES), COUNTS, CLASS_INDICES)
    point = {"rate": np.array([[1.0, 2, 3], [4, 5, 6]]), "pi": np.array([0.3, 0.7])}
    terms = density.evaluate_at_point(COUNTS[:4], 1, point)
    assert_allclose(terms.feature_term, stats.poisson.logpmf(COUNTS[:4], [4, 5, 6]).sum(1))
    assert_allclose(terms.label_term, np.log(0.7))


def test_categorical_feature_is_passed_as_level_indices():
    table = TABLE.assign(c=np.array(["x", "z", "y", "z"])[np.arange(32) % 4])
    coding = fitting.read_training_rows(table, LABELS)[1]
    X = PyMCClassifier(build_poisson_model).to_pymc(table, LABELS)["X"].get_value()
    assert_array_equal(X, np.c_[COUNTS[:, :2], np.array([0, 2, 1, 2])[np.arange(32) % 4]])
    assert X.dtype.kind == "i"
    assert set(coding.generate_synthetic_rows(2)[0][:, 2]) == {0, 1, 2}

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import BaggingClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_set_output_transform_pandas, parametrize_with_checks

from bayesda import LKJ, BayesianLDA, BayesianQDA, BayesianRDA, Horseshoe, InverseWishart
from tests.datasets import LDA, QDA, RDA, convert_to_pandas, make_unbalanced_dataset


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([LDA(), QDA(), RDA(), LDA(InverseWishart()), QDA(InverseWishart())])
def test_estimator_checks_pass(estimator, check):
    check(estimator)


class ContinuousInputMixin:
    """Drops the `categorical` tag, which makes scikit-learn's checks round X to integers."""

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = False
        return tags


class ContinuousLDA(ContinuousInputMixin, BayesianLDA):
    pass


class ContinuousQDA(ContinuousInputMixin, BayesianQDA):
    pass


class ContinuousRDA(ContinuousInputMixin, BayesianRDA):
    pass


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([estimator(random_state=0) for estimator in (ContinuousLDA, ContinuousQDA, ContinuousRDA)])
def test_estimator_checks_on_continuous_data(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore")
def test_set_output_pandas_check_passes():
    check_set_output_transform_pandas("BayesianLDA", LDA())


def test_grid_search_in_pipeline_selects_prior():
    search = GridSearchCV(
        make_pipeline(StandardScaler(), LDA()),
        {"bayesianlda__covariance_prior": [LKJ(), LKJ(eta=1e4)]},
        scoring="neg_log_loss",
        cv=3,
    )
    assert search.fit(*make_unbalanced_dataset((60, 90), spread=0)).best_params_ == {
        "bayesianlda__covariance_prior": LKJ()
    }


def test_fitted_attributes_are_in_input_units(make_any):
    X, y = make_unbalanced_dataset((3000, 5000, 2000), spread=0)
    model = make_any().fit(X, y)
    assert_allclose((model.means_ - [X[y == k].mean(0) for k in range(3)]) / X.std(0), 0, atol=0.005)
    # The classes share a covariance, so any estimate between the last class's sample covariance and the pooled
    # covariance is valid.
    class_covariance, pooled_covariance = np.cov(X[y == 2].T), np.cov((X - model.means_[y]).T)
    actual = model.covariance_.reshape(-1, 4, 4)[-1]
    assert_allclose(
        actual,
        actual.clip(np.minimum(class_covariance, pooled_covariance), np.maximum(class_covariance, pooled_covariance)),
        rtol=0.02,
    )
    assert_allclose(model.priors_, [0.3, 0.5, 0.2], atol=1e-3)
    assert_allclose(model.idata_.posterior["mu"].mean(("chain", "draw")), model.means_, atol=0.05)


def test_fit_single_feature_predicts_and_transforms(make_any):
    X, y = make_unbalanced_dataset((40, 60), 1, separation=3, spread=0)
    model = make_any().fit(X, y)
    assert model.score(X, y) > 0.85
    assert "corr" not in model.idata_.posterior
    assert model.transform(X).shape == (100, 1)


def test_pickle_round_trips_without_training_rows(make_kind):
    X, y = make_unbalanced_dataset((4000, 6000))
    model = make_kind().fit(X, y)
    model.predict_interval(X[:5])
    pickled = pickle.dumps(model)
    assert not any(X[i, 0].tobytes() in pickled for i in range(20))
    assert (pickle.loads(pickled).predict_interval(X[:5]) == model.predict_interval(X[:5])).all()


@pytest.mark.parametrize("exception_type", [ValueError, KeyboardInterrupt])
def test_failed_or_interrupted_refit_preserves_previous_fit(make_default, exception_type, monkeypatch):
    X, y = convert_to_pandas(*make_unbalanced_dataset())
    model = make_default().fit(X, y)
    expected = model.predict_proba(X)

    def raise_exception(*args, **kwargs):
        raise exception_type

    monkeypatch.setattr(
        "bayesda.validation.input_checks.warn_of_identifier_columns", raise_exception
    )  # the last step of a fit
    with pytest.raises(exception_type):
        model.fit(*make_unbalanced_dataset((20, 20), 2))
    assert list(model.feature_names_in_) == list(X)
    assert (model.predict_proba(X) == expected).all()


@pytest.mark.parametrize("seed", range(3))
def test_predictions_are_invariant_to_units_row_order_and_label_names(make_any, seed):
    rng, (X, y) = np.random.default_rng(seed), make_unbalanced_dataset(seed=seed)
    model = make_any().fit(X, y)
    expected, tolerance = model.predict_proba(X), 0.03 if model._fit.config.is_sampled else 1e-6
    X_rescaled = (X + 1e5 * rng.normal(size=4)) * rng.choice([-1, 1], 4) * 10.0 ** rng.integers(-8, 8, 4)
    assert_allclose(make_any().fit(X_rescaled, y).predict_proba(X_rescaled), expected, atol=tolerance)
    order = rng.permutation(len(y))
    assert_allclose(make_any().fit(X[order], y[order]).predict_proba(X), expected, atol=tolerance)
    names = rng.permutation(["é", "b", "A"])
    renamed = make_any().fit(X, names[y])
    assert_allclose(pd.DataFrame(renamed.predict_proba(X), columns=renamed.classes_)[names], expected, atol=tolerance)


@pytest.mark.parametrize(
    ("code", "unexpected_modules"),
    [
        ("import bayesda", ("pandas", "xarray", "numba", "pymc", "matplotlib")),
        (
            "from bayesda import BayesianRDA; BayesianRDA().fit([[0], [1]], [0, 1]).predict([[2]])",
            ("xarray", "pymc", "matplotlib"),
        ),
    ],
)
def test_slow_imports_are_lazy(code, unexpected_modules):
    code += f"; import sys; print([m for m in {unexpected_modules} if m in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_nested_prior_params_are_settable_without_mutating_prior():
    prior = LKJ()
    search = GridSearchCV(LDA(prior), {"covariance_prior__eta": [1e4, 2]}, scoring="neg_log_loss", cv=3)
    assert search.fit(*make_unbalanced_dataset((60, 90), spread=0)).best_params_ == {"covariance_prior__eta": 2}
    model = LDA(prior).set_params(covariance_prior__sd__sigma=3, mean_prior__strength=2)
    assert model.get_params()["covariance_prior__sd__sigma"] == 3
    assert (prior, model.mean_prior) == (LKJ(), Horseshoe(strength=2))
    model_with_new_prior = LDA().set_params(covariance_prior__shrinkage=3, covariance_prior=InverseWishart())
    assert model_with_new_prior.covariance_prior == InverseWishart(3)
    for invalid_params in ({"covariance_prior__width": 3}, {"covariance_prior__eta": -1}, {"prior__eta": 1}):
        with pytest.raises(ValueError, match=r"Invalid parameter|positive"):
            LDA().set_params(**invalid_params)


def test_dir_does_not_evaluate_properties(monkeypatch):
    model = QDA(InverseWishart()).partial_fit(*make_unbalanced_dataset())
    monkeypatch.setattr(np.linalg, "eigh", None)  # any fit or draw needs it
    assert {"idata_", "predict"} <= set(dir(model))
    assert "idata_" not in dir(QDA())


@pytest.mark.filterwarnings("ignore:.*constant within a class")  # one row, drawn three times
def test_bagging_rare_class_fits_and_scores():
    X, y = make_unbalanced_dataset((50, 50, 2), separation=3, spread=0)
    ensemble = BaggingClassifier(LDA(InverseWishart()), 30, oob_score=True, random_state=0).fit(X, y)
    assert any(member.priors_[2] == 0 for member in ensemble.estimators_)
    assert ensemble.oob_score_ > 0.9

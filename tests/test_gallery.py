"""Every model in models/ fits, shows the behavior that it illustrates, and can be saved."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayesda
from bayesda import LKJ, LogNormal, NormalMeans, PyMCClassifier, StudentT
from models import counts, covariate, horseshoe, lda, partial_pooling, qda, student_t
from tests.datasets import LDA, QDA, make_unbalanced_dataset

pytestmark = pytest.mark.filterwarnings("ignore::bayesda.MonteCarloWarning")  # a few of thousands of rows are distant


@pytest.fixture
def fit_gallery_model(tmp_path):
    def fit_and_save(module, X, y, **settings):
        model = PyMCClassifier(module.build, random_state=0, **settings).fit(X, y)
        model.save(tmp_path / "model.nc")
        assert bayesda.load(tmp_path / "model.nc", module.build).idata_.identical(model.idata_)
        return model

    return fit_and_save


def test_every_gallery_model_is_imported():
    assert {path.stem for path in Path(lda.__file__).parent.glob("*.py")} <= set(globals())


@pytest.mark.parametrize(
    ("module", "make_model"), [(lda, LDA), (qda, QDA), (student_t, partial(LDA, likelihood=StudentT()))]
)
@pytest.mark.slow
def test_textbook_models_match_builtin_estimators(module, make_model, fit_gallery_model):
    X, y = make_unbalanced_dataset((25, 35), 2)
    builtin_model = make_model(LKJ(2, LogNormal(X.std(0), 1), ridge=0), mean_prior=NormalMeans(X.mean(0), 0.1)).fit(
        X, y
    )
    model = fit_gallery_model(module, X, y)
    assert_allclose(model.predict_proba(X), builtin_model.predict_proba(X), atol=0.025)
    with pytest.warns(UserWarning, match="'mu0'") if module is qda else np.errstate():
        assert_allclose(
            bayesda.from_posterior(model.idata_, X, y).predict_proba(X), builtin_model.predict_proba(X), atol=0.025
        )


@pytest.mark.slow
def test_horseshoe_shrinks_irrelevant_features(fit_gallery_model):
    X, y = horseshoe.simulate(60, seed=0)
    model = fit_gallery_model(horseshoe, X, y, draws=3000, target_accept=0.95)
    posterior_difference = np.diff(model.idata_.posterior["mu"].mean(("chain", "draw")), axis=0)[0]
    sample_difference = X[y == 1].mean(0) - X[y == 0].mean(0)
    assert np.abs(posterior_difference[1:]).sum() < 0.7 * np.abs(sample_difference[1:]).sum()
    assert posterior_difference[0] > 0.85 * sample_difference[0]
    assert model.score(*horseshoe.simulate(1000, seed=1)) > 0.78


@pytest.mark.slow
def test_partial_pooling_unequal_covariances_stay_distinct(fit_gallery_model):
    X, y = make_unbalanced_dataset((40, 60), 2, spread=2.0)
    posterior = fit_gallery_model(partial_pooling, X, y, draws=2000, target_accept=0.95).idata_.posterior.mean(
        ("chain", "draw")
    )
    assert posterior["pooling"] < 0.45
    assert_allclose(posterior["Sigma"][:, 0, 0], [X[y == k, 0].var() for k in range(2)], rtol=0.3)


@pytest.mark.slow
def test_covariate_model_outperforms_lda_at_equal_ages(fit_gallery_model):
    X, y = covariate.simulate(120, seed=0)
    equal_age_data = covariate.simulate(3000, seed=1, age_difference=0)
    assert fit_gallery_model(covariate, X, y).score(*equal_age_data) > LDA().fit(X, y).score(*equal_age_data) + 0.03


@pytest.mark.slow
def test_count_model_outperforms_lda_on_counts(fit_gallery_model):
    X, y = counts.simulate(90, seed=0)
    test_data = counts.simulate(1500, seed=1)
    count_loss, gaussian_loss = (
        bayesda.evaluate(model, *test_data).metrics.loc["log-loss"]
        for model in (fit_gallery_model(counts, X, y, draws=2500), LDA().fit(X, y))
    )
    assert count_loss["estimate"] < gaussian_loss["lower"]

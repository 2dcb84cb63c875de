import numpy as np
import pytest
from sklearn.metrics import log_loss

import bayesda
from bayesda import InverseWishart
from tests.datasets import LDA, RDA

pytestmark = pytest.mark.filterwarnings("ignore::bayesda.MonteCarloWarning")


def test_rda_four_rows_favors_low_variance_class_at_center():
    proba = RDA().fit([[-1.0], [1], [-2], [2]], [0, 0, 1, 1]).predict_proba([[0.0], [1.5]])[:, 0]
    assert 0.5 <= proba[0] < 0.7
    assert abs(proba[1] - 0.5) < 0.1


@pytest.mark.parametrize("sizes", [(1, 1), (2, 2), (2, 3), (2, 2, 2)])
def test_rda_tiny_sample_has_log_loss_below_chance(sizes):
    rng, y = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    y_test, losses = np.tile(y, 50), []
    for _ in range(20):
        X, X_test = (rng.normal(size=(len(labels), 2)) + 3 * labels[:, None] for labels in (y, y_test))
        losses.append(log_loss(y_test, RDA().fit(X, y).predict_proba(X_test)))
    assert np.mean(losses) < np.log(len(sizes)) - 0.3  # clearly better than guessing


def test_error_reports_one_row_per_class_raise(make_default):
    X, y = np.random.default_rng(0).normal(size=(3, 2)), np.arange(3)
    model = make_default().fit(X, y)
    for compute_report in (
        lambda: model.loo(X, y),
        lambda: bayesda.evaluate(model, X, y, loo=True),
        model.error_rate,
        model.separation,
    ):
        with pytest.raises(ValueError, match="only one distinct row"):
            compute_report()
    summary = model.summary(X, y)
    assert summary.error is None
    assert "only one distinct row" in summary._repr_html_()


@pytest.mark.parametrize("make_model", [LDA, RDA, lambda: LDA(InverseWishart())])
def test_loo_singleton_class_row_counts_as_error(make_model):
    X, y = np.random.default_rng(0).normal(size=(9, 2)), np.array([0, 1, 2, 3, 3, 3, 3, 4, 4])
    model = make_model().fit(X, y)
    result = model.loo(X, y)
    assert list(result.pointwise["method"][:3]) == ["alone"] * 3
    assert not result.pointwise["correct"][:3].any()
    assert "their class has no other observation" in repr(result)
    assert (model.error_rate(X, y)["upper"] > 0.5).all()

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from scipy.stats import yeojohnson
from sklearn.metrics import log_loss

from bayesda import InverseWishart, Jeffreys
from bayesda.ensemble.calibration import HeldOutLabels, calibrate
from bayesda.ensemble.stacking import MAX_MEMBERS, stack_models
from bayesda.ensemble.yeo_johnson import YeoJohnson
from tests.datasets import LDA, QDA, RDA, ignore_duplicate_warning, make_unbalanced_dataset, make_wide_dataset


@pytest.mark.parametrize(("spread", "make_classical", "pooling"), [(0.0, LDA, 1), (0.6, QDA, 0)])
def test_rda_gaussian_data_converges_to_classical_rule(spread, make_classical, pooling):
    X_test, max_differences = make_unbalanced_dataset(seed=9, spread=spread)[0], []
    for n in (12, 200, 30_000):
        X, y = make_unbalanced_dataset((n, 2 * n, n), spread=spread)
        model = RDA().fit(X, y)
        plugin = softmax(make_classical(Jeffreys()).fit(X, y).discriminant_scores(X_test, "plugin"), axis=1)
        max_differences.append(np.abs(model.predict_proba(X_test) - plugin).max())
    assert max_differences[0] > max_differences[1] > max_differences[2]
    assert max_differences[2] < 0.002
    assert model.learned_.loc["pooling", "value"] == pooling
    assert ("LDA" if pooling else "QDA") in model.learned_.loc["pooling", "meaning"]


@pytest.mark.filterwarnings("ignore:The classes are not Gaussian")
def test_rda_skewed_features_are_transformed():
    rng, y = np.random.default_rng(0), np.arange(3300) % 2
    X = np.exp(rng.normal(size=(3300, 3)) + y[:, None] * [1, 1, 0])
    model, gaussian = RDA().fit(X[:300], y[:300]), QDA(InverseWishart()).fit(X[:300], y[:300])
    assert model.learned_.loc["unskewed", "value"] > 0.75
    assert log_loss(y[300:], model.predict_proba(X[300:])) < 0.85 * log_loss(y[300:], gaussian.predict_proba(X[300:]))


@pytest.mark.parametrize("repeat_count", [1, 3])
@pytest.mark.parametrize("p", [15, 1500])
@ignore_duplicate_warning
def test_rda_duplicated_noise_has_chance_log_loss(p, repeat_count):
    X, y = make_wide_dataset((20, 20), p, separation=0)
    X_test, y_test = make_wide_dataset((200, 200), p, seed=1, separation=0)
    assert (
        log_loss(y_test, RDA().fit(np.tile(X, (repeat_count, 1)), np.tile(y, repeat_count)).predict_proba(X_test))
        < 0.78
    )


def test_rda_binary_column_is_not_treated_as_duplicates():
    X, y = np.repeat([[0], [1], [0], [1]], [80, 20, 30, 70], axis=0), np.repeat([0, 1], 100)
    assert_allclose(RDA().fit(X, y).predict_proba([[0], [1]])[:, 1], [30 / 110, 70 / 90], atol=0.04)


def test_rda_subsampling_preserves_rare_class_accuracy():
    X, y = make_unbalanced_dataset((150_000, 150_000, 60), separation=2.5, spread=-0.35)
    X_test, y_test = make_unbalanced_dataset((0, 0, 300), separation=2.5, spread=-0.35, seed=1)
    assert RDA().fit(X, y).score(X_test, y_test) > QDA(Jeffreys()).fit(X, y).score(X_test, y_test) - 0.05 > 0.5


@pytest.mark.parametrize("n_terms", [0, 2])
def test_calibrate_matches_scipy_minimize(n_terms):
    rng = np.random.default_rng(0)
    class_indices, weights, log_prior = rng.integers(3, size=50), rng.uniform(0.5, 2, 50), np.log([0.2, 0.3, 0.5])
    scores = 5 * (rng.normal(size=(2, 3, 50)) + np.eye(3)[class_indices].T)
    terms = rng.normal(size=(n_terms, 3, 50)) + np.eye(3)[class_indices].T
    sd = np.array([0.4, *[1.0] * n_terms, *[0.8] * 3])

    def compute_loss(x):
        weighted = np.tensordot(np.exp(x[:-3]), [scores[1], *terms], 1)
        log_proba = log_softmax(weighted + (x[-3:] + log_prior)[:, None], 0)
        return ((x / sd) ** 2).sum() / 2 - log_proba[class_indices, np.arange(50)] @ weights

    calibration = calibrate(scores, terms, HeldOutLabels(class_indices, weights, log_prior))
    actual = [
        np.log(calibration.inverse_temperature[1]),
        *np.log(calibration.term_weights[1]),
        *calibration.intercept[1],
    ]
    assert_allclose(actual, minimize(compute_loss, 0 * sd).x, atol=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_stack_models_weights_are_continuous_in_scores(seed):
    """The members change along a path between unrelated scores, but the largest step vanishes on a finer grid."""
    rng, model_count = np.random.default_rng(seed), 16
    held_out = HeldOutLabels(rng.integers(2, size=30), np.ones(30), np.log([0.5, 0.5]))
    start, end = rng.normal(size=(2, model_count, 2, 30)) / 4 + np.eye(2)[held_out.codes].T

    def compute_weights(fraction):
        result = stack_models(log_softmax(start + fraction * (end - start), axis=1), held_out, np.zeros(model_count))
        assert len(result.model_indices) <= MAX_MEMBERS
        return np.bincount(result.model_indices, result.weights, model_count)

    assert set(np.flatnonzero(compute_weights(0))) != set(np.flatnonzero(compute_weights(1)))
    interval = 0, 1
    for _ in range(3):
        fractions = np.linspace(*interval, 30)
        steps = np.abs(np.diff(list(map(compute_weights, fractions)), axis=0)).max(axis=1)
        interval = fractions[steps.argmax() :][:2]
    assert steps.max() < 0.02


@pytest.mark.parametrize("skew", [-1.0, -0.3, 0.8])
def test_yeo_johnson_transform_matches_scipy(skew):
    z = np.linspace(-4, 9, 14)
    actual = YeoJohnson(np.zeros(1), np.ones(1), np.array([skew])).transform(z[:, None])[:, 0]
    assert_allclose(actual, yeojohnson(z, 1 + skew), atol=1e-7)


def test_yeo_johnson_estimate_matches_scipy_and_skips_gaussian_classes():
    rng, class_indices = np.random.default_rng(0), np.arange(800) % 2
    z = np.c_[rng.gamma(8, size=800), -rng.gamma(3, size=800), rng.normal(size=800)]
    expected = [yeojohnson((column - column.mean()) / column.std())[1] for column in z.T]
    # The grid has steps of 0.25.
    assert_allclose(1 + YeoJohnson.estimate(z, class_indices, np.ones(800)).skew, expected, atol=0.125)
    assert (
        YeoJohnson.estimate(rng.normal(size=(800, 2)) + 3 * class_indices[:, None], class_indices, np.ones(800)) is None
    )


@pytest.mark.parametrize("make_dataset", [make_unbalanced_dataset, make_wide_dataset])
def test_rda_predict_interval_width_matches_spread_over_training_sets(make_dataset):
    """The intervals are centered on the prediction by construction, so their width is what can be wrong."""
    X_test = make_dataset(seed=100)[0]
    models = [RDA(draws=100).fit(*make_dataset(seed=seed)) for seed in range(20)]
    quartiles = np.quantile([model.predict_proba(X_test) for model in models], [0.25, 0.75], axis=0)
    widths = np.mean([np.diff(model.predict_interval(X_test, 0.5)) for model in models])
    # The interquartile range of 20 values has a relative standard error of 0.26, and less when averaged over rows.
    assert 1 / 2 < widths / np.diff(quartiles, axis=0).mean() < 2
    proba, bounds = models[0].predict_proba(X_test), models[0].predict_interval(X_test, 0.98).values
    assert ((bounds[..., 0] - 0.01 < proba) & (proba < bounds[..., 1] + 0.01)).all()


def test_yeo_johnson_estimate_among_gaussian_features_transforms_only_skewed_feature():
    rng, class_indices = np.random.default_rng(0), np.arange(60) % 2
    z = np.c_[rng.lognormal(size=60), rng.normal(size=(60, 150))]
    skew = YeoJohnson.estimate(z, class_indices, np.ones(60)).skew
    assert skew[0] < -0.75
    assert np.abs(skew[1:]).mean() < 0.02


@pytest.mark.parametrize("make_dataset", [make_unbalanced_dataset, make_wide_dataset])
def test_rda_means_are_sample_means(make_dataset):
    X, y = make_dataset(separation=0.2)
    assert_allclose(RDA().fit(X, y).means_, [X[y == label].mean(axis=0) for label in np.unique(y)], atol=1e-6)

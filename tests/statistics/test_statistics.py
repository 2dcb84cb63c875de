import pickle
import tracemalloc
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bayesda import ClassStatistics, InverseWishart, Jeffreys
from tests.datasets import (
    LDA,
    QDA,
    convert_to_pandas,
    ignore_duplicate_warning,
    make_unbalanced_dataset,
    make_wide_dataset,
)


def make_batch_slices(n, seed):
    return [
        slice(*bounds)
        for bounds in pairwise([0, 1, *np.sort(np.random.default_rng(seed).choice(np.arange(2, n), 4, False)), n])
    ]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "make_dataset", [make_unbalanced_dataset, make_wide_dataset, lambda: make_wide_dataset((120, 130), 210)]
)
def test_statistics_sum_large_offset_is_stable(make_dataset, seed):
    X, y = make_dataset()
    X_shifted = X + 1e8
    total = sum(ClassStatistics.from_data(X_shifted[rows], y[rows]) for rows in make_batch_slices(len(y), seed))
    for k in np.unique(y):
        assert total.counts[k] == (y == k).sum()
        assert_allclose(total.means[k] - 1e8, X[y == k].mean(0), atol=1e-7)
        assert_allclose(total.get_dense_scatter()[k], ((y == k).sum() - 1) * np.cov(X[y == k].T), rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("make_model", [LDA, QDA, lambda: QDA(InverseWishart())])
def test_partial_fit_late_classes_and_levels_equals_fit(make_model, seed):
    X, y = convert_to_pandas(*make_unbalanced_dataset(seed=seed))
    y = y.sort_values(ascending=False)
    X = X.loc[y.index].assign(flag=np.where(np.arange(len(y)) % 3 == 2, "No", "Yes"))
    model = make_model()
    for i, rows in enumerate(make_batch_slices(len(y), seed)):
        model.partial_fit(X[rows].iloc[:, :: -1 if i % 2 else 1], y[rows])
    assert_allclose(model.predict_proba(X), make_model().fit(X, y).predict_proba(X), atol=1e-5)


def test_partial_fit_wide_data_equals_fit():
    X, y = make_wide_dataset()
    model = LDA(InverseWishart())
    for rows in make_batch_slices(len(y), 0):
        model.partial_fit(X[rows], y[rows])
    X_test = make_wide_dataset(seed=1)[0]
    assert_allclose(
        model.decision_function(X_test), LDA(InverseWishart()).fit(X, y).decision_function(X_test), rtol=1e-6
    )


def test_partial_fit_invalid_batch_preserves_state():
    X, y = make_unbalanced_dataset()
    model = LDA(Jeffreys()).partial_fit(X, y, classes=[0, 1, 2])
    for batch, message in (
        ((X * np.inf, y), "infinite"),
        ((X[:, :2], y), "2 features"),
        ((X, y.astype(str)), "one type"),
        ((X, y + 1, [0, 1, 2]), "y has 3"),
    ):
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*batch)
    assert model.statistics_.counts.sum() == len(y)


@pytest.mark.parametrize("p", [1, 4])
@ignore_duplicate_warning
def test_fit_integer_weights_equal_repeated_rows(make_any, p):
    X, y = make_unbalanced_dataset(p=p)
    weights = np.random.default_rng(0).integers(4, size=len(y))
    repeated = make_any().fit(np.repeat(X, weights, axis=0), np.repeat(y, weights))
    assert_allclose(make_any().fit(X, y, weights).predict_proba(X), repeated.predict_proba(X), atol=1e-6)


def test_fit_negative_or_all_zero_weights_raises():
    X, y = make_unbalanced_dataset()
    for weights, message in (
        (-np.ones(83), "non-negative"),
        (np.zeros(83), "zero"),
    ):
        with pytest.raises(ValueError, match=message):
            LDA().fit(X, y, weights)


def test_fit_zero_weight_class_has_zero_probability(make_any):
    X, y = make_unbalanced_dataset()
    model = make_any(priors=[0.2, 0.5, 0.3]).fit(X, y, y != 1)
    expected = make_any(priors=[0.4, 0.6]).fit(X[y != 1], y[y != 1])
    assert model.classes_.tolist() == [0, 1, 2]
    assert_allclose(model.predict_proba(X), np.insert(expected.predict_proba(X), 1, 0, axis=1), atol=1e-6)
    assert_allclose(model.means_, np.insert(expected.means_, 1, np.nan, axis=0), rtol=1e-6)
    assert_allclose(model.priors_, [0.4, 0, 0.6])


def test_partial_fit_declared_classes_persist_after_pickling():
    X, y = make_unbalanced_dataset()
    model = pickle.loads(pickle.dumps(LDA().partial_fit(X[y < 2], y[y < 2], classes=[0, 1, 2])))
    assert model.partial_fit(X, y).classes_.tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="y has 9"):
        model.partial_fit(X[:5], [9] * 5)
    with pytest.raises(ValueError, match="an earlier call gave 0, 1, 2"):
        model.partial_fit(X[:5], [9] * 5, classes=[0, 1, 2, 9])


def test_fit_statistics_from_summary_equals_fit():
    X, y = convert_to_pandas(*make_unbalanced_dataset())
    groups = X.groupby(y)
    covariances = {label: rows.cov().iloc[::-1, ::-1] for label, rows in groups}
    pooled = sum((len(rows) - 1) * rows.cov() for _, rows in groups) / (len(y) - 3)
    for make_model, covariance in ((QDA, covariances), (LDA, pooled)):
        statistics = ClassStatistics.from_summary(y.value_counts(), groups.mean().iloc[::-1], covariance)
        assert_allclose(
            make_model().fit_statistics(statistics).predict_proba(X), make_model().fit(X, y).predict_proba(X), atol=1e-6
        )
    with pytest.raises(ValueError, match="positive semi-definite"):
        ClassStatistics.from_summary([5, 5], pd.DataFrame(np.eye(2)), [[1, 2], [2, 1]])


def test_fit_memory_mapped_table_is_not_copied(make_default, tmp_path):
    X = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(2_000_000, 20))
    y = np.arange(len(X)) % 2
    np.random.default_rng(0).standard_normal(out=X, dtype=np.float32)
    X[:, 0] += y
    make_default().fit(X[:100], y[:100])  # import the libraries before measuring memory
    tracemalloc.start()
    model = make_default().fit(X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.6 * X.nbytes
    assert_allclose(model.means_[:, 0], [0, 1], atol=0.005)

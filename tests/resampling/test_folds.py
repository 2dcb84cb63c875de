from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bayesda import InverseWishart
from bayesda.latent.training_data import TrainingData
from bayesda.resampling.folds import make_leave_one_out_folds, make_stratified_folds
from bayesda.statistics.rows import Rows
from bayesda.statistics.standardization import standardize_statistics
from bayesda.statistics.sufficient_statistics import summarize_rows
from bayesda.tables.columns import Columns
from tests.datasets import LDA, add_missing_values, make_unbalanced_dataset, make_wide_dataset


def make_training_data(X, y, weights=None):
    rows = Rows(X.astype(float), y, np.ones(len(y)) if weights is None else weights)
    statistics = summarize_rows(X, y, rows.weights, np.unique(y), Columns.from_count(X.shape[1]))
    return TrainingData(statistics, rows).assign_groups(standardize_statistics(statistics)[0])


@pytest.mark.parametrize("seed", range(3))
def test_stratified_folds_are_balanced_and_invariant_to_order_units_and_labels(seed):
    X, y = make_unbalanced_dataset(seed=seed)
    folds = make_stratified_folds(make_training_data(X, y).groups)
    assert_array_equal(folds.sum(0), 1)
    assert all(np.ptp(folds[:, y == k].sum(1)) <= 1 for k in range(3))
    order = np.random.default_rng(seed).permutation(len(y))
    transformed = make_training_data((X * [1e-5, -3, 1, 1e4] + 70)[order], (2 - y)[order])
    assert_array_equal(make_stratified_folds(transformed.groups), folds[:, order])


@pytest.mark.parametrize("p", [1, 2, 4])
def test_groups_duplicate_continuous_rows_are_one_observation(p):
    X, y = make_unbalanced_dataset(p=p)
    source_indices = np.repeat(np.arange(83), 1 + np.arange(83) % 3)
    groups = make_training_data(X[source_indices], y[source_indices]).groups
    assert groups.n_observations == 83
    assert_array_equal(groups.compute_class_sizes(), np.bincount(y))
    fold_indices = make_stratified_folds(groups).argmax(0)
    assert len(set(zip(source_indices, fold_indices, strict=True))) == 83
    assert_array_equal(
        make_leave_one_out_folds(groups, np.arange(len(source_indices)) == 4), [source_indices == source_indices[4]]
    )


def test_folds_chance_duplicates_are_split_by_unit_weight():
    X, y, weights = np.array([[0], [1], [0], [1]]), np.array([0, 0, 1, 1]), np.array([80, 20, 25, 4.0])
    groups = make_training_data(X, y, weights).groups
    folds = make_stratified_folds(groups)
    assert groups.n_observations == weights.sum()
    assert_allclose(folds.sum(0), weights)
    assert np.ptp(folds, axis=0).max() <= 1
    assert_array_equal(make_leave_one_out_folds(groups, y == 1).sum(1), [1, 1])


@pytest.mark.parametrize("make_dataset", [make_unbalanced_dataset, make_wide_dataset])
def test_exclude_fold_matches_statistics_of_remaining_rows(make_dataset):
    X, y = make_dataset()
    training = make_training_data(X, y)
    holdout_weights = make_stratified_folds(training.groups)[2]
    remaining = training.exclude_fold(holdout_weights).statistics
    for k in np.unique(y):
        class_rows = X[(y == k) & (holdout_weights == 0)]
        assert_allclose(remaining.means[k], class_rows.mean(0), atol=1e-10)
        assert_allclose(remaining.get_dense_scatter()[k], (len(class_rows) - 1) * np.cov(class_rows.T), atol=1e-8)


def test_groups_symmetric_design_has_no_duplicates():
    X = np.array(list(product([-2, -1, 0, 1, 2], [-1, 1], [-1, 1])) * 2, float)
    y = np.repeat([0, 1], 20)
    X[:, 0] += y
    assert make_training_data(X, y).groups.n_groups == 40


def test_folds_user_groups_are_not_split_after_subsampling():
    X, y = make_unbalanced_dataset()
    subjects = 100 * y + np.arange(83) // 9
    full_data = make_training_data(X, y)
    training = TrainingData(full_data.statistics, Rows(X, y, np.ones(83), subjects))
    remaining = (
        training.exclude_fold((subjects == 0) * 1.0)
        .subsample_rows(np.ones(3), seed=0)
        .assign_groups(standardize_statistics(full_data.statistics)[0])
    )
    fold_indices = make_stratified_folds(remaining.groups).argmax(0)
    assert (
        remaining.groups.n_groups
        == len(set(zip(remaining.rows.groups, fold_indices, strict=True)))
        == len(set(subjects)) - 1
    )


def test_loo_large_table_reused_imputation_matches_refit(monkeypatch):
    X, y = make_unbalanced_dataset((5000, 4000, 3000))
    X = add_missing_values(X, 0.3)
    model = LDA(InverseWishart()).fit(X, y)
    reused_imputation = model.loo(X, y)
    monkeypatch.setattr("bayesda.latent.training_data.ASYMPTOTIC_ROWS_PER_FEATURE", np.inf)
    refitted_imputation = model.loo(X, y)
    assert 0 < np.abs(reused_imputation.proba - refitted_imputation.proba).mean(axis=None) < 0.001
    assert abs(reused_imputation.log_loss - refitted_imputation.log_loss) < 0.1 * refitted_imputation.se / len(y)

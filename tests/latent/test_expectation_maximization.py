"""The EM driver, and the contract of its latent variables."""

import pickle
from dataclasses import dataclass, replace

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayesda import plan
from bayesda.dataset.passes import Dataset, open_source
from bayesda.latent.expectation_maximization import LatentVariable, run_em
from bayesda.latent.student_t import StudentTModel
from bayesda.latent.training_data import build_training_data, fit_latent_variables

ROW_COUNT = 4000
parametrize_latent_variables = pytest.mark.parametrize(
    ("missing_fraction", "student_t_model"),
    [(0.2, None), (0, StudentTModel(None, shared=True)), (0.2, StudentTModel(4.0, shared=False))],
    ids=["missing", "student_t", "student_t_missing"],
)


def make_dataset(missing_fraction=0.0, partition_size=None):
    rng = np.random.default_rng(0)
    y = (rng.random(ROW_COUNT) < 0.4).astype(int)
    noise = rng.normal(size=(ROW_COUNT, 3)) + rng.normal(size=(ROW_COUNT, 1))
    X = noise / np.sqrt(rng.chisquare(6, (ROW_COUNT, 1)) / 3) + y[:, None]
    X[rng.random(X.shape) < missing_fraction] = np.nan
    if partition_size is not None:
        X, y = da.from_array(X, (partition_size, 3)), da.from_array(y, partition_size)
    return Dataset.from_source(open_source(X, y))


@dataclass(frozen=True)
class CountingVariable(LatentVariable):
    required_iterations: int
    iteration_count: int = 0

    def compute_expected_statistics(self, rows):
        return rows.summarize(self.statistics)

    def update_state(self, expected):
        count = self.iteration_count + 1
        return replace(
            self, statistics=expected, iteration_count=count, has_converged=count >= self.required_iterations
        )

    def extend_to_dataset(self, subsample, template):
        return self


@pytest.mark.parametrize(
    ("required_iterations", "has_converged", "expected_count"), [(3, False, 3), (9, False, 5), (3, True, 0)]
)
def test_run_em_stops_at_convergence_or_iteration_limit(required_iterations, has_converged, expected_count):
    dataset = make_dataset()
    state = CountingVariable(dataset.statistics, required_iterations, max_iterations=5, has_converged=has_converged)
    assert run_em(state, dataset).iteration_count == expected_count


@parametrize_latent_variables
def test_run_em_result_is_independent_of_batch_size(missing_fraction, student_t_model):
    dataset = make_dataset(missing_fraction, partition_size=700)
    rows = dataset.sample_rows(np.ones(2), seed=0)
    subsample = rows.take(np.arange(300))
    state = fit_latent_variables(subsample, dataset.statistics, student_t_model)
    state = state.extend_to_dataset(subsample, dataset.statistics)
    actual, expected = (run_em(state, batches).statistics for batches in (dataset, rows))
    assert_allclose(actual.means, expected.means, rtol=1e-9)
    assert_allclose(actual.scatter, expected.scatter, rtol=1e-9)
    assert_allclose(actual.observed.counts, dataset.statistics.observed.counts)


@parametrize_latent_variables
def test_extend_to_dataset_state_holds_no_rows(missing_fraction, student_t_model):
    dataset = make_dataset(missing_fraction)
    rows = dataset.sample_rows(np.ones(2), seed=0)
    state = fit_latent_variables(rows, dataset.statistics, student_t_model).extend_to_dataset(rows, dataset.statistics)
    assert len(pickle.dumps(state)) < rows.weights.nbytes


@parametrize_latent_variables
def test_build_training_data_from_subsample_matches_fit_in_memory(missing_fraction, student_t_model, monkeypatch):
    dataset = make_dataset(missing_fraction)
    expected = build_training_data(dataset, student_t_model)
    monkeypatch.setattr(plan, "MAX_BUFFERED_CELLS", 2400)
    actual = build_training_data(dataset, student_t_model)
    assert len(expected.rows) == ROW_COUNT
    assert actual.rows is None
    standard_error = expected.statistics.compute_within_class_sd().min() / np.sqrt(expected.statistics.counts.max())
    assert_allclose(actual.statistics.means, expected.statistics.means, atol=standard_error)

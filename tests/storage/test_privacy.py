"""No training row of wide data can be read from a model, in memory, pickled or saved."""

import io
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest

import bayesda
from bayesda import ClassStatistics, InverseWishart
from tests.datasets import LDA, QDA, RDA, make_wide_dataset


def collect_pickled_arrays(value):
    arrays = []

    class Collector(pickle.Pickler):
        def persistent_id(self, entry):
            if isinstance(entry, np.ndarray):
                arrays.append(entry)

    Collector(io.BytesIO()).dump(value)
    return arrays


def collect_saved_arrays(model, path):
    model.save(path)
    with h5py.File(path) as file:
        return [variable[()] for variable in file["bayesda"].values()]


def stack_vectors(arrays, p):
    return np.vstack([array.reshape(-1, p) for array in arrays if array.shape[-1:] == (p,) and array.dtype.kind == "f"])


FITS = {
    "lda": lambda X, y: LDA(InverseWishart(), draws=5).fit(X, y),
    "rda": lambda X, y: RDA(draws=5).fit(X, y),
    "stream": lambda X, y: QDA(InverseWishart(), draws=5).partial_fit(X[:-1], y[:-1]).partial_fit(X[-1:], y[-1:]),
    "sum": lambda X, y: QDA(InverseWishart(), draws=5).fit_statistics(
        sum(ClassStatistics.from_data(X[i : i + 1], y[i : i + 1]) for i in range(len(y)))
    ),
}


@pytest.mark.parametrize("scale", [1, 1e12])
@pytest.mark.parametrize("fit", FITS)
def test_stored_vectors_do_not_match_training_rows(fit, scale, tmp_path):
    X, y = make_wide_dataset((20, 25), 300)
    X[:, 0] *= scale
    model = FITS[fit](X, y)
    centered = X - np.array([X[y == k].mean(0) for k in range(2)])[y]
    for arrays in (
        collect_pickled_arrays(model),
        collect_saved_arrays(model, tmp_path / "model.nc"),
        model.statistics_.factors,
    ):
        stored = stack_vectors(arrays, 300)[:, 1:]
        stored = stored[stored.std(1) > 1e-9]
        assert len(stored) > 40
        # A random combination of 20 rows is this correlated with one of them with probability below 1e-6.
        assert np.abs(np.corrcoef(centered[:, 1:], stored)[:45, 45:]).max() < 0.9


@pytest.mark.parametrize("fit", ["lda", "stream"])
def test_stored_factors_depend_only_on_statistics(fit):
    X, y = make_wide_dataset((20, 25), 300)
    X_other = X.copy()
    for k in range(2):
        centered = X[y == k] - X[y == k].mean(0)
        noise = np.random.default_rng(k).normal(size=(len(centered), len(centered) - 1))
        _, singular_values, axes = np.linalg.svd(centered, full_matrices=False)
        X_other[y == k] = (
            X[y == k].mean(0) + np.linalg.qr(noise - noise.mean(0))[0] @ (singular_values[:, None] * axes)[:-1]
        )
    first, second = (FITS[fit](rows, y).statistics_.factors for rows in (X, X_other))
    np.testing.assert_allclose(np.abs(np.vstack(first)), np.abs(np.vstack(second)), atol=1e-7)  # up to sign


@pytest.mark.parametrize("name", ["wide", "wide-stack"])
def test_load_version_1_discards_training_rows(name, tmp_path):
    path = Path(__file__).parent.parent / "saved" / f"v1-{name}.nc"
    with h5py.File(path) as file:
        rows = np.vstack([file[f"bayesda/fit.moments.factors.{k}"][()] for k in range(2)])
    model = bayesda.load(path)
    for arrays in (collect_pickled_arrays(model), collect_saved_arrays(model, tmp_path / "model.nc")):
        stored = stack_vectors(arrays, rows.shape[1])
        assert np.abs(np.corrcoef(rows, stored[stored.std(1) > 1e-9])[:9, 9:]).max() < 0.99  # 4 or 5 rows per class

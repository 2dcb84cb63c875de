"""Row alignment of y, sample_weight and groups with X, in every container and method."""

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import bayesda
from bayesda import ClassStatistics, Jeffreys, plots
from tests.datasets import LDA, convert_to_pandas, make_unbalanced_dataset

X, Y = convert_to_pandas(*make_unbalanced_dataset())
PERMUTATION = np.random.default_rng(0).permutation(len(Y))
MODEL = LDA(Jeffreys()).fit(X, Y)
METHODS = {
    "fit": lambda X, y: LDA(Jeffreys()).fit(X, y),
    "partial_fit": lambda X, y: LDA().partial_fit(X, y),
    "from_data": ClassStatistics.from_data,
    "score": MODEL.score,
    "loo": MODEL.loo,
    "row_weights": MODEL.row_weights,
    "evaluate": lambda X, y: bayesda.evaluate(MODEL, X, y),
    "evaluate other": lambda X, y: bayesda.evaluate(LinearDiscriminantAnalysis(), X, y, loo=True),
    "select_features": lambda X, y: bayesda.select_features(MODEL, X, y),
    "plot canonical": lambda X, y: plots.canonical(MODEL, X, y),
}
CONVERTERS = {
    "series": lambda series: series,
    "frame": lambda series: series.to_frame(),
    "xarray": lambda series: xr.DataArray(series.to_numpy(), {"sample": series.index}),
    "dask": lambda series: dd.from_pandas(series, 2, sort=False),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("container", CONVERTERS)
@pytest.mark.parametrize("features", [X, xr.DataArray(X)], ids=["pandas", "xarray"])
def test_permuted_labels_raise(method, container, features):
    with pytest.raises(ValueError, match="X and y have different row indexes"):
        METHODS[method](features, CONVERTERS[container](Y.iloc[PERMUTATION]))
    plt.close("all")


@pytest.mark.parametrize("container", CONVERTERS)
def test_aligned_labels_are_accepted(container):
    labels = CONVERTERS[container](Y)
    assert_allclose(LDA(Jeffreys()).fit(xr.DataArray(X), labels).means_, MODEL.means_)
    assert MODEL.score(X, labels) == np.mean(MODEL.predict(X) == Y)


@pytest.mark.parametrize("container", CONVERTERS)
def test_permuted_weights_and_groups_raise(container):
    values = CONVERTERS[container](pd.Series(1 + PERMUTATION // 2, X.index[PERMUTATION]))
    for method, name in ((LDA().fit, "sample_weight"), (MODEL.score, "sample_weight"), (LDA().fit, "groups")):
        with pytest.raises(ValueError, match=f"X and {name} have different row indexes"):
            method(X, Y, **{name: values})


def test_partial_fit_permuted_labels_raise():
    with pytest.raises(ValueError, match="different row indexes"):
        LDA().partial_fit(X[:20], Y.iloc[PERMUTATION][:20])


def test_dask_labels_in_other_partitions_raise():
    features, labels = (dd.from_pandas(values, 2, sort=False) for values in (X[:80], Y[:80][::-1]))
    with pytest.raises(ValueError, match="different row indexes"):
        LDA().fit(features, labels)


@pytest.mark.parametrize("labels", [xr.DataArray(Y.to_numpy()), Y.set_axis(1000 + PERMUTATION)])
def test_labels_without_a_related_index_pair_by_position(labels):
    assert_allclose(LDA(Jeffreys()).fit(X.set_axis(PERMUTATION), labels).means_, MODEL.means_)

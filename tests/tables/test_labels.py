import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from bayesda import ClassStatistics, InverseWishart, load
from tests.datasets import LDA, RDA

X = np.random.default_rng(0).normal(size=(40, 2))
ORDERED = pd.Categorical(["low", "high"] * 20, ["low", "high"], ordered=True)
ARROW = pa.array(ORDERED)


@pytest.mark.parametrize("y", [ARROW, pa.chunked_array([ARROW]), pd.Series(pd.arrays.ArrowExtensionArray(ARROW))])
def test_arrow_labels_preserve_declared_order(y):
    assert LDA(InverseWishart()).fit(X, y).classes_.tolist() == ["high", "low"]
    with pytest.raises(ValueError, match="Give priors by label"):
        LDA(InverseWishart(), priors=[0.9, 0.1]).fit(X, y)


def test_class_statistics_preserve_declared_order():
    statistics = ClassStatistics.from_data(X[:20], ORDERED[:20]) + ClassStatistics.from_data(X[20:], ORDERED[20:])
    for source in (statistics, LDA(InverseWishart()).fit_statistics(statistics).statistics_):
        with pytest.raises(ValueError, match="Give priors by label"):
            LDA(InverseWishart(), priors=[0.9, 0.1]).fit_statistics(source)


STAGES = ["none", "mild", "unused", "advanced"]
STAGE_LABELS = np.array(["mild", "advanced", "none", "mild"] * 10)


@pytest.mark.parametrize(
    "y", [pd.Series(pd.Categorical(STAGE_LABELS, STAGES, ordered=True)), pl.Series(STAGE_LABELS, dtype=pl.Enum(STAGES))]
)
def test_class_order_survives_saving_pickling_and_streaming(y, tmp_path):
    model = LDA(InverseWishart()).fit(X, y)
    model.save(tmp_path / "model.nc")
    streamed = LDA(InverseWishart()).partial_fit(X[:20], y[:20]).partial_fit(X[20:], STAGE_LABELS[20:])
    for restored in (model, load(tmp_path / "model.nc"), pickle.loads(pickle.dumps(streamed))):
        assert restored.classes_.tolist() == ["advanced", "mild", "none"]
        assert restored._fit.class_order.tolist() == [2, 1, 0]
    assert LDA(InverseWishart()).fit(X, STAGE_LABELS)._fit.class_order.tolist() == [0, 1, 2]
    assert LDA(InverseWishart()).fit(X, y, sample_weight=STAGE_LABELS != "mild")._fit.class_order.tolist() == [1, 0]


def test_class_order_survives_batch_with_fewer_categories():
    y = pd.Categorical(STAGE_LABELS, STAGES, ordered=True)
    model = LDA(InverseWishart()).partial_fit(X, y).partial_fit(X[:2], y[:2].remove_unused_categories())
    assert model._fit.class_order.tolist() == [2, 1, 0]


def test_partial_fit_accepts_classes_as_set():
    assert LDA().partial_fit(X, np.arange(40) % 2, classes={2, 1, 0}).classes_.tolist() == [0, 1, 2]


@pytest.mark.parametrize("make_model", [LDA, RDA])
def test_single_weighted_class_is_always_predicted(make_model):
    y = np.arange(40) % 2
    model = make_model().fit(X, y, sample_weight=y)
    assert_array_equal(model.predict_proba(X[:2]), [[0, 1], [0, 1]])
    with pytest.raises(ValueError, match="Only class 1 has rows with a sample_weight above 0"):
        model.summary()


def test_transform_zero_weight_class_preserves_width():
    y = np.arange(40) % 3
    for n_components in (None, 2):
        model = LDA(InverseWishart(), n_components=n_components).fit(X, y, sample_weight=y > 0)
        assert model.transform(X).shape == (40, 2)

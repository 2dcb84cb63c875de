import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

from bayesda import DataWarning, Jeffreys
from tests.datasets import LDA, RDA, convert_to_pandas, make_unbalanced_dataset


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as local_cluster,
        Client(local_cluster),
    ):
        yield


def test_dask_array_empty_and_single_class_chunks_match_numpy(make_default):
    X, y = make_unbalanced_dataset()
    X, y = X[np.argsort(y)], np.sort(y)
    lazy = da.from_array(X, ((0, 10, 0, 5, 5, 5, 5, 5, 20, 28), (3, 1)))
    model, expected = make_default().fit(lazy, da.from_array(y, 30)), make_default().fit(X, y)
    proba = model.predict_proba(lazy)
    assert isinstance(proba, da.Array)
    assert_allclose(proba.compute(), expected.predict_proba(X), atol=1e-6)
    assert (model.predict(lazy).compute() == expected.predict(X)).all()


def test_dask_frame_text_weights_and_empty_partitions_match_pandas(make_default):
    X, y = convert_to_pandas(*make_unbalanced_dataset())
    table = X.assign(flag=np.where(np.arange(len(y)) % 2, "a", "b"), y=y, w=1 + np.arange(len(y)) % 3).sort_values(
        ["y", "flag"]
    )
    table = table.reset_index(drop=True).reset_index(names="row")
    lazy, columns = dd.from_pandas(table, npartitions=12), [*X, "flag"]
    lazy, table = (frame[~frame["row"].between(14, 28)] for frame in (lazy, table))
    model = make_default().fit(lazy[columns], lazy["y"], lazy["w"])
    expected = make_default().fit(table[columns], table["y"], table["w"])
    proba = pd.DataFrame(expected.predict_proba(table), table.index, expected.classes_)
    pd.testing.assert_frame_equal(model.predict_proba(lazy).compute(), proba, atol=1e-6)
    assert list(model.predict(lazy).compute()) == list(expected.predict(table))


def test_predict_infinite_value_raises_lazily_naming_column():
    X, y = make_unbalanced_dataset()
    X_infinite = da.from_array(np.where((np.arange(4) == 2) & (y[:, None] == 1), np.inf, X), (20, 4))
    with pytest.raises(ValueError, match="'x2' has infinite"):
        LDA().fit(X_infinite, y)
    lazy_predictions = LDA().fit(X, y).predict(X_infinite)
    with pytest.raises(ValueError, match="'x2' has infinite"):
        lazy_predictions.compute()


@pytest.fixture(params=["distributed", "threads", "synchronous"])
def scheduler(request):
    local_config = {"scheduler": request.param, "dataframe.shuffle.method": "disk"}
    with dask.config.set({} if request.param == "distributed" else local_config):
        yield


def make_separated_table():
    y = np.arange(3000) % 2
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(3000, 2)) + 4 * y[:, None], columns=["a", "b"])
    return table.assign(id=table.index, y=y, w=1 + 2 * (table["b"] > 4 * y))


def make_merged_frame(table, _):
    labels = table[["id", "y", "w"]].sample(frac=1, random_state=0)
    return dd.from_pandas(table[["id", "a", "b"]], 5).merge(dd.from_pandas(labels, 4, sort=False), on="id")


def make_filtered_frame(table, _):
    lazy = dd.from_pandas(pd.concat([table, table.assign(id=-1, a=50.0)], ignore_index=True), 7).shuffle("b")
    return lazy[lazy["id"] >= 0]


def make_parquet_frame(table, output_directory):
    dd.from_pandas(table, 6).to_parquet(output_directory)
    return dd.read_parquet(output_directory)


def make_shuffled_frame(table, _):
    return dd.from_pandas(table, 6).shuffle("id", ignore_index=True)


@pytest.mark.parametrize(
    "make_frame", [make_merged_frame, make_shuffled_frame, make_filtered_frame, make_parquet_frame]
)
def test_fit_any_task_graph_aligns_labels_and_weights(make_frame, scheduler, tmp_path):
    table = make_separated_table()
    lazy, columns = make_frame(table, tmp_path), ["a", "b"]
    for make_model in (lambda: LDA(Jeffreys()), RDA):
        model = make_model().fit(lazy[columns], lazy["y"], lazy["w"])
        expected = make_model().fit(table[columns], table["y"], table["w"])
        assert_allclose(model.statistics_.means, expected.statistics_.means, atol=1e-10)
        score = model.score(lazy[columns], lazy["y"], lazy["w"])
        assert score == pytest.approx(model.score(table, table["y"], table["w"]))
        assert score > 0.99


def test_fit_arrays_from_separate_merges_raises(scheduler):
    lazy = make_merged_frame(make_separated_table(), None)
    with pytest.raises(ValueError, match="separate runs of a shuffle"):
        LDA().fit(lazy[["a", "b"]].values, lazy["y"].values)


@pytest.mark.parametrize(("make_model", "pass_count"), [(LDA, 1), (RDA, 2)])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_fit_reads_each_partition_once_per_pass(make_model, pass_count, is_weighted):
    table, read_indices = make_separated_table(), []

    def read_partition(i):
        read_indices.append(i)
        return table[i::3]

    with dask.config.set(scheduler="synchronous"):
        lazy = dd.from_map(read_partition, range(3), meta=table[:0])
        make_model().fit(lazy[["a", "b"]], lazy["y"], lazy["w"] if is_weighted else None)
    assert sorted(read_indices) == sorted([0, 1, 2] * (pass_count + is_weighted))


def test_fit_outliers_and_infinities_in_any_partition_are_reported():
    table = make_separated_table()
    table.loc[2500, "a"] = -999
    with pytest.warns(DataWarning, match="-999 in column 'x0', row 2500"):
        model = RDA().fit(da.from_array(table[["a", "b"]].to_numpy(), 100), table["y"])
    assert_allclose(model.means_, [[0, 0], [4, 4]], atol=0.1)
    table.loc[5, "a"], table.loc[2900, "b"] = -np.inf, np.inf
    lazy = dd.from_pandas(table, 12)
    with pytest.raises(ValueError, match="'a', 'b' has infinite"):
        LDA().fit(lazy[["a", "b"]], lazy["y"])


def test_fit_and_score_labels_from_separate_merge_raise(scheduler):
    rows = pd.DataFrame({"x": np.random.default_rng(0).normal(size=60), "y": np.arange(60) % 2, "id": np.arange(60)})
    merged = dd.from_pandas(rows, 6).merge(dd.from_pandas(rows[["id"]], 3), on="id", broadcast=False)
    persisted = merged.persist()
    model = LDA(Jeffreys()).fit(persisted[["x"]], persisted["y"])
    assert_allclose(model.means_, rows.groupby("y")[["x"]].mean())
    for method in (model.fit, model.score):
        with pytest.raises(ValueError, match="Compute the whole frame once"):
            method(merged[["x"]].compute(), merged["y"])
        with pytest.raises(ValueError, match="separate runs"):
            method(merged[["x"]].persist(), merged["y"].persist())


def test_fit_parquet_ordered_labels_with_positional_priors_raises(tmp_path):
    y = pd.Categorical(["low", "high"] * 20, ["low", "high"], ordered=True)
    pd.DataFrame({"x": np.random.default_rng(0).normal(size=40), "y": y}).to_parquet(tmp_path / "rows.parquet")
    frame = dd.read_parquet(tmp_path / "rows.parquet")
    with pytest.raises(ValueError, match="Give priors by label"):
        LDA(Jeffreys(), priors=[0.9, 0.1]).fit(frame[["x"]], frame["y"])

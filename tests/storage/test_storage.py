import gc
import re
import resource
from pathlib import Path

import arviz as az
import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayesda
from bayesda import LKJ, InverseWishart, Jeffreys, LogNormal
from bayesda.storage import netcdf
from bayesda.storage.schema import write_model
from tests.datasets import (
    LDA,
    QDA,
    RDA,
    convert_to_pandas,
    ignore_convergence_warning,
    make_unbalanced_dataset,
    make_wide_dataset,
)

SAVED_DIRECTORY = Path(__file__).parent.parent / "saved"
PRIOR_FIELDS = {"median", "center", "strength", "recenter"}  # prior arguments, documented in api.md


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.nc"


@ignore_convergence_warning
def test_load_reproduces_predictions(make_any, path):
    X, y = convert_to_pandas(*make_unbalanced_dataset())
    X["a/b é"] = np.where(np.arange(len(y)) % 2, "No", "Yes")
    model = make_any(priors=pd.Series({"oak": 0.2, "ash": 0.3, "elm": 0.5}), draws=400).fit(X, y)
    model.save(path)
    loaded = bayesda.load(path)
    assert type(loaded) is type(model)
    assert list(loaded.feature_names_in_) == list(X)
    assert (loaded.predict_proba(X) == model.predict_proba(X)).all()
    assert_allclose(loaded.predict_interval(X), model.predict_interval(X), atol=1e-12)
    assert_allclose(loaded.fit(X, y).predict_proba(X), model.predict_proba(X), atol=1e-12)
    with az.from_netcdf(path) as tree:
        assert_allclose(
            az.summary(tree, var_names="mu", kind="stats")["mean"],
            model.idata_.posterior["mu"].mean(("chain", "draw")).values.ravel(),
        )


@pytest.mark.parametrize(
    "labels",
    [
        np.array([False, True]),
        np.array([-3, 7], np.int8),
        np.array([2**62, 1]),
        np.array([1.0, 2]),
        np.array(["1", "é"]),
        np.array(["a", "é"], np.dtypes.StringDType()),
        np.array(["a\0b", "\udcff"], object),
        np.array([b"a", b"\xff"]),
        np.array([1, 2], np.float16),
        np.array([1, 2], "timedelta64[s]"),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[s]"),
    ],
)
def test_load_preserves_label_dtype(labels, path):
    X, y = make_unbalanced_dataset((20, 30))
    model = LDA(Jeffreys(), priors=dict(zip(labels, [0.3, 0.7], strict=True)), draws=10).fit(X, labels[y])
    model.save(path)
    np.testing.assert_array_equal(bayesda.load(path).predict(X), model.predict(X), strict=True)
    assert bayesda.load(path).priors == model.priors


def test_load_preserves_parameters_and_wide_models(path):
    X, y = make_wide_dataset()
    for model in (RDA(), LDA(InverseWishart(30.0)), LDA(LKJ(4, LogNormal([1, 2, 3])))):
        X_train = X[:, :3] if isinstance(getattr(model, "covariance_prior", None), LKJ) else X
        model.fit(X_train, y).save(path)
        assert bayesda.load(path).get_params() == model.get_params()
        assert (bayesda.load(path).predict_proba(X_train) == model.predict_proba(X_train)).all()


def test_save_failure_raises_and_preserves_existing_file(path):
    model = LDA(Jeffreys(), draws=10).fit(*make_unbalanced_dataset())
    model.save(path)
    original_bytes, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))  # simulates a full disk
    try:
        with pytest.raises(OSError, match="too large"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    gc.collect()  # HDF5 would crash here if the failed write had gone through it
    assert path.read_bytes() == original_bytes
    assert list(path.parent.iterdir()) == [path]


def test_load_flipped_bit_raises_or_has_no_effect(path):
    X, y = convert_to_pandas(*make_unbalanced_dataset(p=2))
    model = LDA(Jeffreys(), draws=2).fit(X, y)
    model.save(path)
    original_bytes, rejection_count = path.read_bytes(), 0
    label_offsets = [match.start() for match in re.finditer(b"oak|f1", original_bytes)]
    for offset in [*label_offsets, *np.random.default_rng(0).integers(len(original_bytes), size=300)]:
        path.write_bytes(original_bytes[:offset] + bytes([original_bytes[offset] ^ 1]) + original_bytes[offset + 1 :])
        try:
            loaded = bayesda.load(path)
        except ValueError:
            rejection_count += 1
        else:
            assert loaded.discriminant_scores(X[:3]).identical(model.discriminant_scores(X[:3]))
    assert rejection_count > 20


def test_save_over_draw_limit_stores_only_means_for_arviz(path):
    X, y = make_wide_dataset([30] * 40, 200)
    model = QDA(InverseWishart()).fit(X, y)
    with pytest.raises(ValueError, match="exceeds the limit"):
        _ = model.idata_
    model.save(path)
    assert (bayesda.load(path).predict_proba(X[:5]) == model.predict_proba(X[:5])).all()
    with az.from_netcdf(path) as tree:
        assert set(tree.posterior) == {"mu", "pi"}
        assert_allclose(tree.posterior["mu"].mean(("chain", "draw")), model.means_, atol=0.12)  # 6 standard errors


def test_save_thins_arviz_draws_to_size_limit(make_kind, path, monkeypatch):
    monkeypatch.setattr("bayesda.storage.netcdf.MAX_ARVIZ_BYTES", 96_000)
    make_kind().fit(*make_unbalanced_dataset()).save(path)
    with az.from_netcdf(path) as tree:
        assert tree.posterior["mu"].shape == (4, 250, 3, 4)
    assert bayesda.load(path).idata_.posterior["Sigma"].shape[:2] == (4, 1000)


def test_load_preserves_declared_classes_and_order(path):
    X, y = make_unbalanced_dataset()
    labels = pd.Series(pd.Categorical.from_codes(y, ["low", "medium", "high"], ordered=True))
    LDA(Jeffreys(), draws=np.int64(5)).partial_fit(X, labels, classes=["low", "medium", "high"]).save(path)
    with pytest.raises(ValueError, match="by label"):
        bayesda.load(path).decide(X, priors=[0.7, 0.2, 0.1])
    with pytest.raises(ValueError, match="y has 'none'"):
        bayesda.load(path).partial_fit(X[:1], ["none"])


def test_saving_docs_list_every_format_key():
    def collect_keys(section):
        entries = section.values() if isinstance(section, dict) else section if isinstance(section, list) else ()
        return {
            *(section if isinstance(section, dict) else ()),
            *(key for entry in entries for key in collect_keys(entry)),
        }

    used_keys = set()
    for saved_path in SAVED_DIRECTORY.glob("v[2-9]-*.nc"):
        used_keys |= collect_keys(write_model(netcdf.load(saved_path)))
    page = (SAVED_DIRECTORY.parent.parent / "docs/methods/file-format.md").read_text("utf-8")
    assert (
        used_keys - set(bayesda.BayesianLDA().get_params()) - set(re.findall(r"[`\"](\w+)[`\"]", page)) - PRIOR_FIELDS
        == set()
    )


def test_load_invalid_or_newer_file_raises_specific_error(path):
    model = LDA(Jeffreys(), draws=10).fit(*make_unbalanced_dataset())
    model.save(path)
    original_bytes = path.read_bytes()
    corrupted = original_bytes.replace(model._fit.posterior.base.distribution.axes.tobytes()[:8], bytes(8))
    for content in (original_bytes[: len(original_bytes) // 2], b"", b"a,b\n1,2\n", corrupted):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated, damaged or not a netCDF"):
            bayesda.load(path)
    model.idata_.to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="from_posterior"):
        bayesda.load(path)
    path.write_bytes(original_bytes)
    with h5py.File(path, "r+") as file:
        file["bayesda"].attrs["format_version"] = 99
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        bayesda.load(path)

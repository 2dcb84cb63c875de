"""The estimators inside scikit-learn's meta-estimators, SHAP's calling convention, ArviZ files and Dask."""

import copy

import arviz as az
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.ensemble import BaggingClassifier
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score

import bayesda
from bayesda import InverseWishart, Jeffreys, StudentT
from tests.datasets import LDA, convert_to_pandas, make_mixed_table, make_unbalanced_dataset

X, Y = convert_to_pandas(*make_unbalanced_dataset())


@pytest.mark.filterwarnings("error")
def test_feature_names_in_none_matches_arrays_by_position(make_default):
    model = make_default().fit(X, Y)
    duplicate = copy.copy(model)
    duplicate.feature_names_in_ = None
    assert_allclose(duplicate.predict_proba(X.to_numpy()), model.predict_proba(X))
    assert model.feature_names_in_.tolist() == list(X)


@pytest.mark.parametrize("likelihood", [None, StudentT()])
def test_feature_names_in_assignment_renames_columns(likelihood, tmp_path):
    table, labels = make_mixed_table()
    model = LDA(InverseWishart(), likelihood=likelihood).fit(table, labels)
    expected, renamed = model.predict_proba(table), table.add_prefix("new_")
    model.feature_names_in_ = renamed.columns
    model.save(tmp_path / "model.nc")
    for estimator in (model, bayesda.load(tmp_path / "model.nc")):
        assert_allclose(estimator.predict_proba(renamed.iloc[:, ::-1]), expected)
        assert estimator.partial_fit(renamed, labels).coded_features_[0] == "new_mass"
    with pytest.raises(ValueError, match="4 distinct names"):
        model.feature_names_in_ = ["a", "b"]


@pytest.mark.parametrize(
    "names", [[400, 402, 404, 406], [0.5, 1.5, 2.5, 3.5], pd.MultiIndex.from_product([[1, 2]] * 2)]
)
def test_get_feature_names_out_accepts_labels_of_any_type(names):
    table = X.set_axis(names, axis=1)
    model = LDA(Jeffreys()).fit(table, Y)
    assert model.get_feature_names_out(table.columns).tolist() == ["bayesianlda0", "bayesianlda1"]
    with pytest.raises(ValueError, match="input_features"):
        model.get_feature_names_out(table.columns[::-1])


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "selector", [SelectFromModel(LDA(), threshold=-np.inf, max_features=2), RFE(LDA(), n_features_to_select=2)]
)
def test_feature_selectors_index_input_columns(selector, class_count):
    rng, y = np.random.default_rng(0), np.arange(240) % class_count
    table = pd.DataFrame(
        {
            "noise_category": pd.Categorical(rng.integers(4, size=240)),
            "signal": rng.normal(1.5 * y),
            "noise": rng.normal(size=240),
            "signal_category": pd.Categorical(np.where(rng.random(240) < 0.5, y, rng.integers(4, size=240))),
        }
    )
    assert selector.fit(table, y).get_support().tolist() == [False, True, False, True]
    assert selector.estimator_.coef_.shape[1] == len(selector.estimator_.coded_features_)


@pytest.mark.parametrize("sizes", [(58, 2), (30, 30, 2)])
@pytest.mark.filterwarnings("ignore::bayesda.DataWarning")
def test_bagging_decision_function_is_finite_with_a_rare_class(sizes):
    features, y = make_unbalanced_dataset(sizes, separation=3, spread=0)
    ensemble = BaggingClassifier(LDA(InverseWishart()), 20, random_state=0).fit(features, y)
    assert any(member.priors_[-1] == 0 for member in ensemble.estimators_)
    assert np.isfinite(ensemble.decision_function(features)).all()


def test_routed_single_training_group_is_fitted_as_ungrouped(make_default):
    groups = np.arange(len(Y)) % 2
    arguments = {"cv": LeaveOneGroupOut(), "scoring": "neg_log_loss", "error_score": "raise"}
    with sklearn.config_context(enable_metadata_routing=True):
        actual = cross_val_score(make_default(), X, Y, params={"groups": groups}, **arguments)
    assert_allclose(actual, cross_val_score(make_default(), X, Y, groups=groups, **arguments))


def test_partial_fit_after_grouped_fit_raises():
    model = LDA(Jeffreys()).fit(X, Y, groups=np.arange(len(Y)) // 2)
    expected = model.predict_proba(X)
    with pytest.raises(ValueError, match="fitted with groups"):
        model.partial_fit(X, Y)
    assert_allclose(model.predict_proba(X), expected)


def test_arviz_summary_is_unchanged_by_netcdf_round_trip(tmp_path):
    idata = LDA(InverseWishart(), draws=50, priors=[0.2, 0.3, 0.5]).fit(X, Y).idata_
    idata.to_netcdf(tmp_path / "tree.nc")
    idata.posterior.to_netcdf(tmp_path / "posterior.nc")
    with az.from_netcdf(tmp_path / "tree.nc") as tree, az.from_netcdf(tmp_path / "posterior.nc") as posterior:
        for loaded in (tree, posterior.to_dataset()):
            pd.testing.assert_frame_equal(az.summary(loaded), az.summary(idata))
    assert idata.posterior["mu"].sel(label="oak").shape == (4, 50, 4)


@pytest.mark.parametrize("labels", [Y, Y.to_numpy(str), Y.astype("category")])
def test_lazy_string_predictions_write_to_parquet(labels, tmp_path):
    model, lazy_frame = LDA(Jeffreys()).fit(X, labels), dd.from_pandas(X, 2, sort=False)
    lazy_frame.assign(predicted=model.predict(lazy_frame)).to_parquet(tmp_path)
    assert pd.read_parquet(tmp_path)["predicted"].tolist() == model.predict(X).tolist()


def test_zero_weight_class_errors_name_sample_weight():
    model = LDA(Jeffreys()).fit(X, Y, (Y != "oak").astype(int))
    report = bayesda.evaluate(model, X[Y != "oak"], Y[Y != "oak"])
    for call in (
        lambda: bayesda.evaluate(model, X, Y),
        lambda: report.at(0.5, "oak"),
        lambda: model.decide(X, threshold=0.5, pos_label="oak"),
        lambda: model.decide(X, costs={("oak", "ash"): 2}),
        lambda: model.log_likelihood_ratio(X, "oak", "ash"),
        lambda: model.log_odds("oak", "ash"),
        lambda: model.explain(X, "oak", "ash"),
        lambda: model.row_weights(X, Y),
    ):
        with pytest.raises(ValueError, match=r"'oak'.*sample_weight of 0"):
            call()
    with pytest.raises(ValueError, match="the classes are 'ash', 'elm', 'oak'"):
        model.log_odds("fir", "ash")

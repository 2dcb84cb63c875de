"""Check every public method of the three estimators on combinations of data and model options.

To add an option, add it to `FACTORS` and apply it in `make_dataset` or `make_estimator`. The covering designs and every
test then include it. Only the public API is used.
"""

import ast
from collections import namedtuple
from functools import cache
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less
from scipy import stats
from scipy.special import softmax
from sklearn.base import clone
from sklearn.metrics import log_loss

import bayesda
from bayesda import BayesianLDA, BayesianQDA, BayesianRDA, ClassStatistics, StudentT

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore::bayesda.MonteCarloWarning"
)

ESTIMATOR_TYPES = {"lda": BayesianLDA, "qda": BayesianQDA, "rda": BayesianRDA}
# The training row count and the numeric feature count. Over 200 features, the documented limits and storage differ.
SHAPES = {"narrow": (48, 3), "wide": (24, 40), "very_wide": (24, 205)}
FACTORS = {
    "estimator": tuple(ESTIMATOR_TYPES),
    "likelihood": ("gaussian", "student_t"),
    "missing": (False, True),
    "categories": (False, True),
    "groups": (False, True),
    "weights": (None, "integer", "relative"),
    "shape": tuple(SHAPES),
}
Case = namedtuple("Case", FACTORS)

LABELS = np.array(["ash", "elm", "oak"])
CLASS_PROPORTIONS = np.array([3, 5, 4]) / 12
TEST_ROW_COUNT = 120
RANDOM_STATE = 0
SEED_COUNT = 6
DRAWS_PER_CHAIN = 100
FALSE_ALARM_PROBABILITY = 1e-4
ROUNDING_TOLERANCE = 1e-7
SOLVER_TOLERANCE = 1e-4
# A sampled model stops averaging draws at a standard error of 0.003 in a probability, and of 0.02 in a log density,
# which is at most 0.005 in a probability. Two such estimates may differ by five times the sum.
SAMPLED_PROBABILITY_TOLERANCE = 5 * (0.003 + 0.005)


class Dataset(NamedTuple):
    X: pd.DataFrame
    y: np.ndarray
    metadata: dict  # The `sample_weight` and `groups` arguments, if the case has them.


def is_constructible(case):
    return case.estimator != "rda" or case.likelihood == "gaussian"


def exceeds_feature_limit(case):
    return case.likelihood == "student_t" and case.shape == "very_wide"


def is_sampled(case):
    return case.estimator != "rda" and case.shape == "narrow"


def has_parameter_priors(case):
    return case.estimator != "rda"


def build_covering_design(cases, strength, initial_cases=()):
    """Extend `initial_cases` greedily until it has every combination of `strength` levels that occurs in `cases`."""
    interactions = {case: set(combinations(enumerate(case), strength)) for case in cases}
    design = list(initial_cases)
    uncovered = set().union(*interactions.values()).difference(*(interactions[case] for case in design))
    while uncovered:
        design.append(max(cases, key=lambda case: len(interactions[case] & uncovered)))
        uncovered -= interactions[design[-1]]
    return design


CONSTRUCTIBLE_CASES = list(filter(is_constructible, map(Case._make, product(*FACTORS.values()))))
ALL_CASES = [case for case in CONSTRUCTIBLE_CASES if not exceeds_feature_limit(case)]
PAIRWISE_CASES = build_covering_design(ALL_CASES, 2)
THREE_WAY_CASES = build_covering_design(ALL_CASES, 3, PAIRWISE_CASES)
SAMPLED_PAIRWISE_CASES = build_covering_design(list(filter(is_sampled, ALL_CASES)), 2)
SAMPLED_THREE_WAY_CASES = build_covering_design(list(filter(is_sampled, ALL_CASES)), 3, SAMPLED_PAIRWISE_CASES)


def format_case(case):
    return "-".join(name if level is True else level for name, level in case._asdict().items() if level)


def parametrize_cases(cases, *, where=lambda case: True, slow_cases=()):
    """Run a test on each of `cases` and `slow_cases` that satisfies `where`."""
    parameters = [
        pytest.param(case, marks=[] if case in cases else [pytest.mark.slow], id=format_case(case))
        for case in filter(where, dict.fromkeys([*cases, *slow_cases]))
    ]
    return pytest.mark.parametrize("case", parameters)


def make_dataset(case, *, is_training=True):
    """Return three unbalanced, well separated classes. Test rows are independent and have no metadata."""
    row_count, feature_count = SHAPES[case.shape]
    row_count = row_count if is_training else TEST_ROW_COUNT
    rng = np.random.default_rng([row_count, feature_count])
    class_indices = np.repeat(np.arange(3), np.rint(CLASS_PROPORTIONS * row_count).astype(int))
    noise = np.sqrt(0.8) * rng.normal(size=(row_count, feature_count)) + np.sqrt(0.2) * rng.normal(size=(row_count, 1))
    metadata = {}
    if case.groups and is_training:
        groups = np.arange(row_count) // 2
        noise = np.sqrt(0.7) * noise + np.sqrt(0.3) * rng.normal(size=(row_count // 2, feature_count))[groups]
        metadata["groups"] = groups
    if case.likelihood == "student_t":
        noise /= np.sqrt(rng.chisquare(8, (row_count, 1)) / 8)
    feature_indices = np.arange(feature_count)
    shift = {"narrow": 2.5, "wide": 1.6, "very_wide": 1.0}[case.shape]
    values = noise + shift * (feature_indices % 3 == class_indices[:, None])
    X = pd.DataFrame(values * 3.0 ** (feature_indices % 3) + 20).add_prefix("x")
    if case.categories:
        color_indices = np.where(rng.random(row_count) < 0.4, class_indices, rng.integers(3, size=row_count))
        X["color"] = np.array(["red", "green", "blue"])[color_indices]
        X["flag"] = pd.array(rng.random(row_count) < 0.5, "boolean")
    if case.missing:
        X = X.mask(rng.random(X.shape) < 0.1)
    if case.weights and is_training:
        is_integer = case.weights == "integer"
        metadata["sample_weight"] = 1 + (rng.random(row_count) < 0.25) if is_integer else rng.uniform(1, 3, row_count)
    order = rng.permutation(row_count)
    return Dataset(
        X.iloc[order].reset_index(drop=True).rename("row{}".format),
        LABELS[class_indices[order]],
        {name: column[order] for name, column in metadata.items()},
    )


def make_estimator(case, random_state=RANDOM_STATE):
    parameters = {"likelihood": StudentT()} if case.likelihood == "student_t" else {}
    return ESTIMATOR_TYPES[case.estimator](draws=DRAWS_PER_CHAIN, random_state=random_state, **parameters)


@cache
def fit_model_with_seed(case, random_state):
    X, y, metadata = make_dataset(case)
    return make_estimator(case, random_state).fit(X, y, **metadata)


def fit_model(case, seed_offset=0):
    """Return the fitted model for `case`. Tests share it, so they must not change it."""
    return fit_model_with_seed(case, RANDOM_STATE + seed_offset)


def get_numeric_columns(X):
    return X.select_dtypes(float).columns


def make_query_rows(case):
    """Return six test rows. The last four are moved toward the overall mean, so their probabilities do not saturate."""
    X = make_dataset(case, is_training=False).X
    columns, X_query = get_numeric_columns(X), X[:6].copy()
    scale = np.array([[1], [1], [0.5], [0.3], [0.1], [0.03]])
    X_query[columns] = X[columns].mean() + (X_query[columns] - X[columns].mean()) * scale
    return X_query


def get_probability_tolerance(case):
    return SAMPLED_PROBABILITY_TOLERANCE if is_sampled(case) else ROUNDING_TOLERANCE


def compute_row_outputs(model, X):
    """Return the output of each method that has one result per row, with rows on the first axis."""
    return {
        "predict_log_proba": model.predict_log_proba(X),
        "discriminant_scores": model.discriminant_scores(X).values,
        "log_likelihood_ratio": model.log_likelihood_ratio(X, "ash", ["elm", "oak"]).to_numpy(),
        "predict_interval": model.predict_interval(X).values,
        "typicality": model.typicality(X).values,
        "transform": model.transform(X),
        "predict_table": model.predict_table(X).drop(columns="predicted").to_numpy(),
    }


def assert_interval_contains_estimate(table):
    assert ((table["lower"] <= table["estimate"]) & (table["estimate"] <= table["upper"])).all()


def compute_chance_error_bound(row_count):
    """Return an error rate that a classifier without signal goes below with `FALSE_ALARM_PROBABILITY` at most."""
    return stats.binom.ppf(FALSE_ALARM_PROBABILITY, row_count, 1 - CLASS_PROPORTIONS.max()) / row_count


# Coverage of this file


@pytest.mark.parametrize("estimator_type", ESTIMATOR_TYPES.values())
def test_public_member_of_estimator_is_used_in_this_file(estimator_type):
    used_names = {
        node.attr
        for node in ast.walk(ast.parse(Path(__file__).read_text("utf-8")))
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "model"
    }
    # `dir` of the class lists the fitted attributes too, because they are properties.
    public_names = {name for name in dir(estimator_type) if not name.startswith("_")}
    metadata_routing_names = {name for name in public_names if name.endswith(("_request", "_routing"))}
    assert public_names - metadata_routing_names - used_names == set()


@pytest.mark.parametrize(("design", "strength"), [(PAIRWISE_CASES, 2), (THREE_WAY_CASES, 3)])
def test_covering_design_contains_every_valid_combination_of_levels(design, strength):
    for factor_names in map(list, combinations(FACTORS, strength)):
        actual, expected = (pd.DataFrame(cases)[factor_names].drop_duplicates() for cases in (design, ALL_CASES))
        assert len(actual) == len(expected), factor_names


# Predictions


@parametrize_cases(THREE_WAY_CASES)
def test_predict_proba_sums_to_one_and_matches_other_prediction_methods(case):
    model, X = fit_model(case), make_query_rows(case)
    probabilities = model.predict_proba(X)
    assert_array_equal(model.classes_, LABELS)
    assert probabilities.shape == (len(X), len(LABELS))
    assert_allclose(probabilities.sum(axis=1), 1)
    assert np.isfinite(model.predict_log_proba(X)).all()
    assert_allclose(np.exp(model.predict_log_proba(X)), probabilities, atol=ROUNDING_TOLERANCE)
    assert_allclose(softmax(model.decision_function(X), axis=1), probabilities, atol=ROUNDING_TOLERANCE)
    assert_allclose(softmax(model.discriminant_scores(X), axis=1), probabilities, atol=get_probability_tolerance(case))
    assert_array_equal(model.predict(X), LABELS[probabilities.argmax(axis=1)])


@parametrize_cases(THREE_WAY_CASES)
def test_predict_proba_with_any_priors_follows_bayes_rule_on_likelihood_ratios(case):
    model, X = fit_model(case), make_query_rows(case)
    log_ratios = [model.log_likelihood_ratio(X, label, "oak")["log_ratio"] for label in ("ash", "elm")]
    log_likelihoods = np.column_stack([*log_ratios, np.zeros(len(X))])
    priors, tolerance = np.array([0.7, 0.1, 0.2]), get_probability_tolerance(case)
    assert_allclose(model.predict_proba(X), softmax(log_likelihoods + np.log(model.priors_), axis=1), atol=tolerance)
    probabilities = model.predict_proba(X, priors=dict(zip(LABELS[::-1], priors[::-1], strict=True)))
    assert_allclose(probabilities, softmax(log_likelihoods + np.log(priors), axis=1), atol=tolerance)
    assert_array_equal(model.predict(X, priors=priors), LABELS[probabilities.argmax(axis=1)])
    assert_allclose(model.log_likelihood_ratio(X, "oak", "ash")["log_ratio"], -log_ratios[0], atol=ROUNDING_TOLERANCE)


@parametrize_cases(THREE_WAY_CASES)
def test_predict_proba_with_all_cells_missing_returns_priors(case):
    model, X = fit_model(case), make_query_rows(case)
    X_empty = X.mask(np.ones(X.shape, bool))[:1]
    assert_allclose(model.predict_proba(X_empty)[0], model.priors_, atol=ROUNDING_TOLERANCE)


@parametrize_cases(THREE_WAY_CASES)
def test_row_outputs_do_not_depend_on_batch_or_column_order(case):
    model, X = fit_model(case), make_query_rows(case)
    expected = compute_row_outputs(model, X)
    for row_indices in ([4], [5, 2, 2, 0]):
        for name, actual in compute_row_outputs(model, X.iloc[row_indices, ::-1]).items():
            assert_allclose(actual, expected[name][row_indices], 1e-6, ROUNDING_TOLERANCE, err_msg=name)


@parametrize_cases(THREE_WAY_CASES, slow_cases=ALL_CASES)
def test_predictions_on_test_rows_are_better_than_chance(case):
    model, (X, y, _) = fit_model(case), make_dataset(case, is_training=False)
    probabilities = model.predict_proba(X)
    error = np.mean(LABELS[probabilities.argmax(axis=1)] != y)
    assert error < compute_chance_error_bound(len(y))
    assert log_loss(y, probabilities) < stats.entropy(CLASS_PROPORTIONS)


@parametrize_cases(PAIRWISE_CASES)
def test_score_with_weights_is_weighted_accuracy(case):
    model, X = fit_model(case), make_query_rows(case)
    y, weights = np.tile(LABELS, 2), np.arange(1, 7)
    assert model.score(X, y, weights) == pytest.approx(np.average(model.predict(X) == y, weights=weights))


@parametrize_cases(THREE_WAY_CASES)
def test_decide_with_costs_minimizes_expected_cost(case):
    model, X = fit_model(case), make_query_rows(case)
    costs = np.array([[0, 9, 9], [1, 0, 1], [2, 1, 0]])
    expected_costs = model.predict_proba(X) @ costs
    decisions = model.decide(X, costs=costs)
    assert decisions.index.equals(X.index)
    decided_costs = expected_costs[np.arange(len(X)), np.searchsorted(LABELS, decisions.to_numpy(str))]
    assert_allclose(decided_costs, expected_costs.min(axis=1), atol=costs.max() * get_probability_tolerance(case))
    assert model.decide(X, abstain_cost=0.7).notna().all()  # The most probable of three classes has an error under 0.7.
    assert model.decide(X.mask(np.ones(X.shape, bool)), abstain_cost=0.1).isna().all()


@parametrize_cases(THREE_WAY_CASES)
def test_predict_interval_is_nested_and_consistent_with_predict_proba(case):
    model, X = fit_model(case), make_query_rows(case)
    inner, outer = (model.predict_interval(X, ci_prob).values for ci_prob in (0.5, 0.9))
    bounds = np.stack([outer[..., 0], inner[..., 0], inner[..., 1], outer[..., 1]])
    assert (np.diff(bounds, axis=0, prepend=0, append=1) >= 0).all()
    assert (outer[..., 1] > outer[..., 0]).any()
    # `predict_proba` is the mean of the distribution that has these quantiles, which limits it on both sides.
    probabilities, masses = model.predict_proba(X), [0.05, 0.2, 0.5, 0.2, 0.05]
    min_mean = np.tensordot(masses[1:], bounds, 1)
    max_mean = np.tensordot(masses[:-1], bounds, 1) + masses[-1]
    # The mean of independent values in [0, 1] has a standard error of at most 0.5 / sqrt(draw count).
    tolerance = 4 * 0.5 / np.sqrt(4 * DRAWS_PER_CHAIN)
    assert (min_mean - tolerance <= probabilities).all()
    assert (probabilities <= max_mean + tolerance).all()


@parametrize_cases(THREE_WAY_CASES)
def test_typicality_accepts_class_members_and_rejects_outlier(case):
    model, (X, y, _) = fit_model(case), make_dataset(case, is_training=False)
    typicality = model.typicality(X).values
    assert ((typicality >= 0) & (typicality <= 1)).all()
    X_outlier = X[:1].copy()
    X_outlier[get_numeric_columns(X)] = 1000.0
    assert model.typicality(X_outlier).max() < 0.05
    # A threshold at the most extreme of n training rows rejects a Beta(1, n) fraction of new rows.
    max_rejection_rate = stats.beta.isf(FALSE_ALARM_PROBABILITY, 1, SHAPES[case.shape][0])
    assert np.mean(typicality[y[:, None] == LABELS] < 0.01) < max_rejection_rate


@parametrize_cases(PAIRWISE_CASES)
def test_predict_table_matches_row_outputs_and_counts_copies_once(case):
    model, X = fit_model(case), make_query_rows(case)
    table, probabilities = model.predict_table(X), model.predict_proba(X)
    cells = (np.arange(len(X)), probabilities.argmax(axis=1))
    expected = np.c_[probabilities[cells], model.predict_interval(X).values[cells], model.typicality(X).values[cells]]
    assert table.index.equals(X.index)
    assert table["predicted"].tolist() == model.predict(X).tolist()
    assert_allclose(table[["probability", "lower", "upper", "typicality"]], expected, atol=ROUNDING_TOLERANCE)
    pooled = model.predict_table(pd.concat([X, X]), groups=[*X.index, *X.index])
    pd.testing.assert_frame_equal(pooled, table, check_names=False)


@parametrize_cases(PAIRWISE_CASES)
def test_decide_with_min_typicality_leaves_outlier_unassigned(case):
    model, X = fit_model(case), make_query_rows(case)
    X.loc[X.index[0], get_numeric_columns(X)] = 1000.0
    is_unassigned = model.decide(X, min_typicality=0.05).isna()
    assert is_unassigned.iloc[0]
    assert_array_equal(is_unassigned, model.typicality(X).max("label") < 0.05)


@parametrize_cases(PAIRWISE_CASES)
def test_evaluate_threshold_and_predictive_values_match_decide(case):
    model, (X, y, _) = fit_model(case), make_dataset(case, is_training=False)
    report = bayesda.evaluate(model, X, y, pos_label=["ash", "oak"])
    threshold = report.find_threshold(sensitivity=0.9)
    is_predicted = (model.decide(X, threshold=threshold, pos_label=["ash", "oak"]) != "elm").to_numpy()
    expected = [is_predicted[y != "elm"].mean(), (y[is_predicted] != "elm").mean(), (y[~is_predicted] == "elm").mean()]
    assert_allclose(report.at(threshold).metrics.loc[["sensitivity", "PPV", "NPV"], "estimate"], expected)
    assert expected[0] > 0.9


@parametrize_cases(PAIRWISE_CASES)
def test_discriminant_score_draws_favor_true_class(case):
    model, (X, y, _) = fit_model(case), make_dataset(case, is_training=False)
    draws = model.discriminant_scores(X[:60], "draws")
    assert dict(draws.sizes) == {"chain": 4, "draw": DRAWS_PER_CHAIN, "obs": 60, "label": len(LABELS)}
    assert np.isfinite(draws).all()
    assert np.mean(draws.mean(("chain", "draw")).idxmax("label").values != y[:60]) < compute_chance_error_bound(60)


@parametrize_cases(PAIRWISE_CASES)
def test_explain_with_one_observed_feature_attributes_likelihood_ratio_to_it(case):
    model, X = fit_model(case), make_query_rows(case).dropna(subset="x0")[:2]
    X = X.mask(np.broadcast_to(X.columns != "x0", X.shape))
    expected = pd.DataFrame(0.0, X.index, [*X, "prior"])
    expected["prior"] = np.log(model.priors_[0] / model.priors_[2])
    expected["x0"] = model.predict_log_proba(X) @ [1, 0, -1] - expected["prior"]
    pd.testing.assert_frame_equal(model.explain(X, "ash", "oak"), expected, atol=1e-6)


@parametrize_cases(PAIRWISE_CASES)
def test_class_shares_on_shifted_batch_is_closer_to_batch_than_to_training_proportions(case):
    model, (X, y, _) = fit_model(case), make_dataset(case, is_training=False)
    is_selected = (y == "ash") | (np.arange(len(y)) < 15)
    shares = model.class_shares(X[is_selected])
    assert shares.index.tolist() == LABELS.tolist()
    assert shares["estimate"].sum() == pytest.approx(1)
    assert_interval_contains_estimate(shares)
    assert shares.loc["ash", "estimate"] > (np.mean(y[is_selected] == "ash") + CLASS_PROPORTIONS[0]) / 2


# Fitted attributes and parameter reports


@parametrize_cases(THREE_WAY_CASES)
def test_fitted_attributes_describe_training_data(case):
    model, (X, y, _) = fit_model(case), make_dataset(case)
    numeric_columns = get_numeric_columns(X).tolist()
    indicator_columns = ["color[blue]", "color[green]", "color[red]", "flag"] if case.categories else []
    assert model.n_features_in_ == X.shape[1]
    assert model.feature_names_in_.tolist() == X.columns.tolist()
    assert model.dropped_features_ == []
    assert model.coded_features_ == numeric_columns + indicator_columns
    assert model.priors_.sum() == pytest.approx(1)
    assert model.statistics_.labels.tolist() == LABELS.tolist()
    assert model.means_.shape == model.statistics_.means.shape == (len(LABELS), len(model.coded_features_))
    # Shrinkage and weights move the means, but not as far as the mean of another class.
    sample_means, sd = X[numeric_columns].groupby(y).mean().to_numpy(), X[numeric_columns].std().to_numpy()
    for means in (model.means_, model.statistics_.means):
        distances = np.linalg.norm((means[:, None, : len(numeric_columns)] - sample_means) / sd, axis=-1)
        assert distances.argmin(axis=1).tolist() == [0, 1, 2]


@parametrize_cases(THREE_WAY_CASES)
def test_covariance_is_positive_definite_or_raises_over_200_features(case):
    model, feature_count = fit_model(case), SHAPES[case.shape][1]
    if case.shape == "very_wide":
        with pytest.raises(ValueError, match="covariance_"):
            _ = model.covariance_
        return
    covariance = model.covariance_[..., :feature_count, :feature_count]
    assert covariance.ndim == (2 if case.estimator == "lda" else 3)
    assert_allclose(covariance, covariance.mT, atol=ROUNDING_TOLERANCE)
    assert (np.linalg.eigvalsh(covariance) > 0).all()


@parametrize_cases(THREE_WAY_CASES)
def test_idata_mean_draws_average_to_means(case):
    model = fit_model(case)
    draws = model.idata_.posterior["mu"]
    assert (draws.sizes["chain"], draws.sizes["draw"]) == (4, DRAWS_PER_CHAIN)
    expected = pd.DataFrame(model.means_, columns=model.coded_features_)[draws["feature"].values].to_numpy()
    z_scores = (draws.mean(("chain", "draw")) - expected) / draws.std(("chain", "draw")) * np.sqrt(4 * DRAWS_PER_CHAIN)
    # The factor 2 allows for an effective sample size of a quarter of the draws.
    assert abs(z_scores).max() < 2 * stats.norm.isf(FALSE_ALARM_PROBABILITY / z_scores.size / 2)


@parametrize_cases(THREE_WAY_CASES)
def test_transform_has_one_column_per_variate_in_order_of_explained_variance(case):
    model, X = fit_model(case), make_query_rows(case)
    scores = model.transform(X)
    assert scores.shape == (len(X), len(model.get_feature_names_out())) == (len(X), len(LABELS) - 1)
    assert model.explained_variance_ratio_.sum() == pytest.approx(1)
    assert model.explained_variance_ratio_[0] >= model.explained_variance_ratio_[1] >= 0


@parametrize_cases(THREE_WAY_CASES)
def test_transform_of_complete_rows_is_linear_with_scalings(case):
    model, X = fit_model(case), make_query_rows(case._replace(missing=False))
    slopes = model.transform(X.assign(x1=X["x1"] + 1)) - model.transform(X)
    assert_allclose(slopes - model.scalings_[1], 0, atol=ROUNDING_TOLERANCE)


@parametrize_cases(THREE_WAY_CASES, where=lambda case: case.estimator == "lda")
def test_linear_rule_of_lda_is_better_than_chance(case):
    model, (X, y, _) = fit_model(case), make_dataset(case._replace(missing=False), is_training=False)
    if case.categories:
        X = X.join(pd.get_dummies(X["color"]).rename(columns="color[{}]".format))
    X = X.drop(columns="color", errors="ignore").astype(float)
    scores = X[model.coded_features_].to_numpy() @ model.coef_.T + model.intercept_
    assert np.mean(LABELS[scores.argmax(axis=1)] != y) < compute_chance_error_bound(len(y))
    terms = model.log_odds("ash", "oak").mean(("chain", "draw"))
    log_odds = X[terms["feature"].values].to_numpy() @ terms["coef"].values + terms["intercept"].item()
    assert np.median(log_odds[y == "ash"]) > 0 > np.median(log_odds[y == "oak"])


@parametrize_cases(THREE_WAY_CASES, where=has_parameter_priors)
def test_row_weights_downweight_outlier_only_with_student_t(case):
    model, (X, y, _) = fit_model(case), make_dataset(case)
    X.loc["row0", get_numeric_columns(X)] = 1000.0
    weights = model.row_weights(X, y)
    assert weights.index.equals(X.index)
    if case.likelihood == "student_t":
        assert 0 < weights["row0"] < 0.1 * weights.drop("row0").min()
    else:
        assert (weights == 1).all()


@parametrize_cases(PAIRWISE_CASES, where=lambda case: case.likelihood == "student_t")
def test_idata_nu_on_data_with_finite_variance_exceeds_two(case):
    model = fit_model(case)
    assert model.idata_.posterior["nu"].median() > 2


@parametrize_cases(THREE_WAY_CASES, where=lambda case: case.estimator == "rda")
def test_learned_pooling_and_shrinkage_of_rda_are_fractions(case):
    model = fit_model(case)
    assert model.learned_.loc[["pooling", "shrinkage"], "value"].round(9).between(0, 1).all()


@parametrize_cases(PAIRWISE_CASES)
def test_separation_and_canonical_variates_detect_separated_classes(case):
    model = fit_model(case)
    separation, variates = model.separation(), model.canonical_variates()
    assert len(separation) == 3
    assert (separation["lower"] > 0).all()
    if case.shape == "narrow":
        assert_interval_contains_estimate(separation)
    assert variates.n_dimensions == variates["supported"].sum() >= 1
    assert 0.5 < variates["correlation"][0] <= 1


# Reports on the training rows


@parametrize_cases(PAIRWISE_CASES)
def test_loo_on_training_rows_is_consistent_and_better_than_chance(case):
    model, (X, y, metadata) = fit_model(case), make_dataset(case)
    result = model.loo(X, y, **metadata)
    assert result.proba.index.equals(X.index)
    assert_allclose(result.proba.sum(axis=1), 1)
    log_scores, weights = np.log(result.proba.to_numpy()[y[:, None] == LABELS]), result.pointwise["weight"]
    assert result.elpd == pytest.approx(log_scores @ weights)
    assert result.log_loss == pytest.approx(-np.average(log_scores, weights=weights))
    assert result.error == pytest.approx(np.average(result.proba.idxmax(axis=1) != y, weights=weights))
    assert result.se > 0
    assert result.log_loss < stats.entropy(CLASS_PROPORTIONS)
    assert result.elpd < np.log(model.predict_proba(X)[y[:, None] == LABELS]) @ weights
    with pytest.raises(ValueError, match="training data"):
        model.loo(X.assign(x0=X["x0"] + 1), y, **metadata)


@parametrize_cases(PAIRWISE_CASES)
def test_summary_tables_match_error_rate_and_separation(case):
    model, (X, y, metadata) = fit_model(case), make_dataset(case)
    summary, error_rate = model.summary(X, y, **metadata), model.error_rate(X, y, **metadata)
    assert_interval_contains_estimate(error_rate)
    assert error_rate["estimate"].item() < 1 - CLASS_PROPORTIONS.max()
    assert (error_rate["estimate"].item() > 0) == (error_rate["misclassified"].item() > 0)
    assert error_rate["upper"].item() > 0
    pd.testing.assert_frame_equal(summary.error, error_rate)
    pd.testing.assert_frame_equal(summary.separation, model.separation())
    assert_allclose(summary.classes["probability"], model.priors_)
    assert type(model).__name__ in str(summary)


@parametrize_cases(PAIRWISE_CASES, where=lambda case: case.shape != "very_wide")
def test_inference_data_has_finite_log_likelihood_for_each_row_or_group(case):
    model, (X, y, metadata) = fit_model(case), make_dataset(case)
    tree = model.inference_data(X, y, **metadata)
    log_likelihood = tree.log_likelihood["y"]
    assert log_likelihood.shape[-1] == len(np.unique(metadata.get("groups", X.index)))
    assert np.isfinite(log_likelihood).all()
    assert_array_equal(LABELS[tree.observed_data["y"]], y)


@parametrize_cases(PAIRWISE_CASES, where=lambda case: has_parameter_priors(case) and case.shape != "very_wide")
def test_to_pymc_free_variables_are_in_idata(case):
    model, (X, y, _) = fit_model(case), make_dataset(case)
    pymc_model = model.to_pymc(X, y)
    assert {variable.name for variable in pymc_model.observed_RVs} == {"x", "y"}
    assert {variable.name for variable in pymc_model.free_RVs} <= set(model.idata_.posterior)


# Equivalent ways to fit


def assert_same_fit(actual_model, expected_model, case):
    """Assert that two fits have the same statistics and probabilities, within Monte Carlo error if they are sampled."""
    X, tolerance = make_query_rows(case), SOLVER_TOLERANCE
    assert_allclose(actual_model.statistics_.counts, expected_model.statistics_.counts, SOLVER_TOLERANCE)
    assert_allclose(actual_model.statistics_.means, expected_model.statistics_.means, atol=SOLVER_TOLERANCE)
    if is_sampled(case):
        # Rounding makes two chains diverge. Allow five standard errors, with a quarter of the draws effective.
        posterior_sd = np.diff(expected_model.predict_interval(X, 0.95))[..., 0] / 4
        tolerance = SAMPLED_PROBABILITY_TOLERANCE + 5 * posterior_sd * np.sqrt(2 / DRAWS_PER_CHAIN)
    assert_array_less(np.abs(actual_model.predict_proba(X) - expected_model.predict_proba(X)), tolerance)


@parametrize_cases(PAIRWISE_CASES)
def test_fit_transform_of_clone_with_same_seed_reproduces_fit(case):
    (X, y, metadata), expected_model = make_dataset(case), fit_model(case)
    model = clone(expected_model)
    model.set_params(n_components=1)
    assert model.get_params() == expected_model.get_params() | {"n_components": 1}
    model.set_output(transform="pandas")
    scores = model.fit_transform(X, y, **metadata)
    assert scores.index.equals(X.index)
    assert_allclose(scores, expected_model.transform(X)[:, :1], atol=ROUNDING_TOLERANCE)
    assert_array_equal(model.predict_proba(X[:6]), expected_model.predict_proba(X[:6]))


@parametrize_cases(THREE_WAY_CASES, where=lambda case: has_parameter_priors(case) and not case.groups)
def test_partial_fit_in_two_batches_matches_fit(case):
    model, (X, y, metadata) = make_estimator(case), make_dataset(case)
    for rows in (slice(15), slice(15, None)):
        model.partial_fit(X[rows], y[rows], **{name: column[rows] for name, column in metadata.items()})
    assert_same_fit(model, fit_model(case), case)


@parametrize_cases(
    THREE_WAY_CASES,
    where=lambda case: has_parameter_priors(case) and case.likelihood == "gaussian" and not case.groups,
)
def test_fit_statistics_matches_fit(case):
    model, (X, y, metadata) = make_estimator(case), make_dataset(case)
    model.fit_statistics(ClassStatistics.from_data(X, y, **metadata))
    assert_same_fit(model, fit_model(case), case)


@parametrize_cases(PAIRWISE_CASES, where=has_parameter_priors)
def test_fit_with_resolved_priors_matches_fit(case):
    model, (X, y, metadata) = fit_model(case), make_dataset(case)
    assert_same_fit(make_estimator(case).set_params(**model.prior_).fit(X, y, **metadata), model, case)


@parametrize_cases(
    THREE_WAY_CASES,
    where=lambda case: case.weights == "integer" and not case.groups,
)
def test_fit_with_integer_weights_matches_fit_on_repeated_rows(case):
    model, (X, y, metadata) = make_estimator(case), make_dataset(case)
    row_indices = np.repeat(np.arange(len(y)), metadata["sample_weight"])
    assert_same_fit(model.fit(X.iloc[row_indices], y[row_indices]), fit_model(case), case)


@parametrize_cases(THREE_WAY_CASES, where=lambda case: case.weights == "relative")
def test_fit_with_relative_weights_ignores_their_scale(case):
    model, (X, y, metadata) = make_estimator(case), make_dataset(case)
    model.fit(X, y, **metadata | {"sample_weight": metadata["sample_weight"] / 64})
    assert_same_fit(model, fit_model(case), case)


# Saving and Monte Carlo error


@parametrize_cases(THREE_WAY_CASES)
def test_load_after_save_restores_outputs_and_parameters(case, tmp_path):
    model, X = fit_model(case), make_query_rows(case)
    model.save(tmp_path / "model.nc")
    loaded_model = bayesda.load(tmp_path / "model.nc")
    assert type(loaded_model) is type(model)
    assert loaded_model.get_params() == model.get_params()
    expected = compute_row_outputs(model, X)
    for name, actual in compute_row_outputs(loaded_model, X).items():
        assert_allclose(actual, expected[name], 1e-9, 1e-12, err_msg=name)
    for name in ("classes_", "feature_names_in_", "coded_features_", "priors_", "means_", "covariance_"):
        assert_array_equal(getattr(loaded_model, name, None), getattr(model, name, None), err_msg=name)
    assert_allclose(loaded_model.idata_.posterior["mu"], model.idata_.posterior["mu"], 1e-9, 1e-12)


def assert_mcse_matches_spread(estimates, mcse):
    """Assert that `mcse` is within a factor of 2 of the sd of `estimates` over seeds, which are on the first axis.

    The chi-squared limits have the degrees of freedom of one output, so they hold however the outputs are correlated.
    """
    variance, squared_mcse = np.var(estimates, axis=0, ddof=1), np.mean(np.square(mcse), axis=0)
    ratio = np.sqrt(np.mean((variance + ROUNDING_TOLERANCE**2) / (squared_mcse + ROUNDING_TOLERANCE**2)))
    limits = stats.chi2.ppf([FALSE_ALARM_PROBABILITY, 1 - FALSE_ALARM_PROBABILITY], SEED_COUNT - 1)
    lower, upper = np.sqrt(limits / (SEED_COUNT - 1))
    assert lower / 2 < ratio < 2 * upper, f"sd / mcse = {ratio:.3g}"


@parametrize_cases(SAMPLED_PAIRWISE_CASES, slow_cases=SAMPLED_THREE_WAY_CASES)
def test_log_likelihood_ratio_mcse_matches_spread_over_seeds(case):
    X = make_query_rows(case)
    tables = [fit_model(case, i).log_likelihood_ratio(X, "ash", "oak") for i in range(SEED_COUNT)]
    assert_mcse_matches_spread([table["log_ratio"] for table in tables], [table["mcse"] for table in tables])


@parametrize_cases(
    SAMPLED_PAIRWISE_CASES,
    slow_cases=SAMPLED_THREE_WAY_CASES,
)
def test_discriminant_scores_mcse_matches_spread_over_seeds(case):
    X = make_query_rows(case)
    scores = [fit_model(case, i).discriminant_scores(X) for i in range(SEED_COUNT)]
    assert_mcse_matches_spread(scores, [score.coords.get("mcse", 0 * score) for score in scores])


@parametrize_cases(PAIRWISE_CASES, where=lambda case: not is_sampled(case))
def test_closed_form_log_likelihood_ratio_has_zero_mcse_and_ignores_seed(case):
    X = make_query_rows(case)
    first, second = (fit_model(case, i).log_likelihood_ratio(X, "ash", "oak") for i in range(2))
    assert (first["mcse"] == 0).all()
    assert_allclose(first, second, atol=ROUNDING_TOLERANCE)


# Documented limits


@parametrize_cases(build_covering_design(list(filter(exceeds_feature_limit, CONSTRUCTIBLE_CASES)), 2))
def test_fit_with_student_t_and_over_200_features_raises(case):
    with pytest.raises(ValueError, match="200"):
        fit_model(case)


@parametrize_cases(PAIRWISE_CASES, where=lambda case: case.shape == "very_wide")
def test_inference_data_with_over_200_features_raises(case):
    model, (X, y, metadata) = fit_model(case), make_dataset(case)
    with pytest.raises(ValueError, match="200"):
        model.inference_data(X, y, **metadata)


@parametrize_cases(PAIRWISE_CASES, where=lambda case: case.likelihood == "student_t")
def test_fit_statistics_with_student_t_raises(case):
    model, (X, y, _) = make_estimator(case), make_dataset(case)
    with pytest.raises(ValueError, match="StudentT"):
        model.fit_statistics(ClassStatistics.from_data(X, y))


@parametrize_cases(
    THREE_WAY_CASES, where=lambda case: has_parameter_priors(case) and (case.missing or case.likelihood == "student_t")
)
def test_to_pymc_without_rows_or_sufficient_statistics_raises(case):
    with pytest.raises(ValueError, match=r"to_pymc\(X, y\)"):
        fit_model(case).to_pymc()


@parametrize_cases(THREE_WAY_CASES)
def test_predict_and_fit_with_invalid_column_raise_and_keep_fit(case):
    model, (X, y, metadata) = fit_model(case), make_dataset(case)
    expected = model.predict_proba(X[:2])
    with pytest.raises(ValueError, match="x1"):
        model.predict(X.drop(columns="x1"))
    with pytest.raises(ValueError, match="infinite"):
        model.predict(X.assign(x1=np.inf))
    with pytest.raises(ValueError, match="infinite"):
        model.fit(X.assign(x1=np.inf), y, **metadata)
    assert_array_equal(model.predict_proba(X[:2]), expected)

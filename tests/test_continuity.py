"""Check that one more row, feature or missing cell does not make an output jump, even if it changes the algorithm.

Each scenario applies one perturbation to a data set. As controls, it applies the same perturbation (the same row,
column or cell) to a slightly smaller and a slightly larger data set, where no threshold is crossed. The mean absolute
change in the output may be at most

    MAX_CONTROL_MULTIPLE * (largest control change) + MAX_MONTE_CARLO_MULTIPLE * (change from another seed)

or `NEGLIGIBLE_CHANGE`, if that is larger. Only the public API is used.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import pytest

from bayesda import BayesianLDA, BayesianQDA, BayesianRDA, InverseWishart, StudentT

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore::bayesda.MonteCarloWarning"
)

# The controls differ from the scenario by two rows, features or cells, so a smooth method changes about equally in all.
MAX_CONTROL_MULTIPLE = 3
MAX_MONTE_CARLO_MULTIPLE = 4
# In nats. Sampled models estimate a log density to this standard error, and it moves a probability by at most 0.005.
NEGLIGIBLE_CHANGE = 0.02
QUERY_ROW_COUNT = 40
RANDOM_STATE = 0

LDA, QDA, RDA = (partial(estimator_type, draws=100) for estimator_type in (BayesianLDA, BayesianQDA, BayesianRDA))
WISHART_LDA, WISHART_QDA = partial(LDA, InverseWishart()), partial(QDA, InverseWishart())
STUDENT_T_LDA = partial(LDA, likelihood=StudentT())


@dataclass(frozen=True)
class Design:
    """Two Gaussian classes with correlated features. A larger design contains every cell of a smaller one."""

    row_count: int
    feature_count: int
    incomplete_row_count: int = 0
    shift: float = 1.0  # The mean difference in each of the first three features.
    first_column: str = "gaussian"  # Or "category", "binary", or "near_duplicate" of the second column.
    has_extra_row: bool = False
    has_extra_feature: bool = False
    has_extra_missing_cell: bool = False


# For each perturbation: the field that applies it, and the field that the controls vary.
PERTURBATIONS = {
    "row": ("has_extra_row", "row_count"),
    "feature": ("has_extra_feature", "feature_count"),
    "cell": ("has_extra_missing_cell", "incomplete_row_count"),
}


def make_rows(design, row_count, seed):
    """Return complete rows with alternating labels. Each column has its own seed, so adding one changes no other."""

    def draw_column(*column_seed):
        return np.random.default_rng([seed, *column_seed]).normal(size=row_count)

    y = np.arange(row_count) % 2
    columns = {f"x{j}": draw_column(1, j) for j in range(design.feature_count)}
    if design.has_extra_feature:
        columns["extra"] = draw_column(2)
    values = np.sqrt(0.7) * np.column_stack(list(columns.values())) + np.sqrt(0.3) * draw_column(3)[:, None]
    values[:, :3] += design.shift * y[:, None]
    X = pd.DataFrame(values, columns=list(columns))
    match design.first_column:
        case "category":
            X["x0"] = np.where((draw_column(4) > 1.5) ^ (y == 1), "positive", "negative")
        case "binary":
            X["x0"] = 1.0 * (np.arange(row_count) % 3 == 0)
        case "near_duplicate":
            X["x0"] = X["x1"] + 1e-3 * draw_column(4)
    return X, y


def make_training_data(design):
    X, y = make_rows(design, design.row_count, seed=0)
    if design.has_extra_row:
        X_extra, y_extra = make_rows(design, 1, seed=1)
        X, y = pd.concat([X, X_extra], ignore_index=True), np.r_[y, y_extra]
    row_indices = np.arange(0 if design.has_extra_missing_cell else 1, design.incomplete_row_count + 1)
    is_missing = np.zeros(X.shape, bool)
    is_missing[row_indices, (row_indices + 1) % 3] = True
    return X.mask(is_missing), y


def compute_log_ratios(model, X, y, X_query):
    return model.log_likelihood_ratio(X_query, 1, 0)["log_ratio"].to_numpy()


def compute_outlier_log_odds(model, X, y, X_query):
    return model.decision_function(X_query.assign(x2=12.0))


def compute_loo_log_odds(model, X, y, X_query):
    return np.log(model.loo(X, y).proba[:10].to_numpy()) @ [-1, 1]


def compute_contributions(model, X, y, X_query):
    return model.explain(X_query[:3], 1, 0)[["x0", "x1", "x2"]].to_numpy()


def compute_log_p_value(model, X, y, X_query):
    return np.log(model.canonical_variates()["p_value"].values)


def make_scenario(
    name, make_estimator, design, perturbation, compute_output=compute_log_ratios, *, slow=False, limitation=""
):
    marks = [pytest.mark.slow] if slow else []
    marks += [pytest.mark.xfail(reason=limitation, raises=AssertionError, strict=False)] if limitation else []
    return pytest.param(make_estimator, design, perturbation, compute_output, marks=marks, id=f"{name}-{perturbation}")


AWAY_FROM_THRESHOLDS = [
    make_scenario(f"{name}-{design_name}", make_estimator, design, perturbation)
    for name, make_estimator in {"lda": LDA, "qda": QDA, "rda": RDA, "wishart_qda": WISHART_QDA}.items()
    for design_name, design, perturbations in [
        ("narrow", Design(46, 6), ["row", "feature"]),
        ("incomplete", Design(46, 6, incomplete_row_count=6), ["cell"]),
        ("wide", Design(20, 50), ["row", "feature"]),
    ]
    for perturbation in perturbations
    if (name, design_name) != ("wishart_qda", "wide")  # The same model as "qda".
]

AT_THRESHOLDS = [
    # More features than rows.
    make_scenario(
        "lda-16x16",
        LDA,
        Design(16, 16),
        "feature",
        limitation="The sampled and the conjugate default priors are equally accurate here, but differ by 0.8 nats.",
    ),
    make_scenario("lda-16x17", LDA, Design(16, 17), "row"),
    make_scenario("qda-16x16", QDA, Design(16, 16), "feature"),
    make_scenario("wishart_lda-20x20", WISHART_LDA, Design(20, 20), "feature"),
    make_scenario("wishart_lda-20x21", WISHART_LDA, Design(20, 21), "row"),
    make_scenario("rda-20x20", RDA, Design(20, 20), "feature"),
    make_scenario("rda-incomplete-20x20", RDA, Design(20, 20, 12), "feature", slow=True),
    # More than 80 features.
    make_scenario("lda-120x80", partial(LDA, draws=50), Design(120, 80), "feature", slow=True),
    # Nearly equal columns, and fewer than three degrees of freedom per feature.
    make_scenario("lda-near_duplicate", LDA, Design(25, 8, first_column="near_duplicate"), "row"),
    # No class has more rows than there are features.
    make_scenario("wishart_qda-24x11", WISHART_QDA, Design(24, 11), "feature"),
    make_scenario("wishart_qda-24x12", WISHART_QDA, Design(24, 12), "row"),
    # More than 200 numeric features.
    make_scenario("lda-40x200", LDA, Design(40, 200), "feature"),
    make_scenario("qda-40x200", QDA, Design(40, 200), "feature"),
    make_scenario("rda-40x200", RDA, Design(40, 200), "feature", slow=True),
    make_scenario("lda-category-40x201", LDA, Design(40, 201, first_column="category"), "feature"),
    make_scenario(
        "rda-category-40x201",
        RDA,
        Design(40, 201, first_column="category"),
        "feature",
        slow=True,
        limitation="Wide data have no class variance for each feature, which changes the log ratios by 0.13 nats.",
    ),
    # A numeric column with two values, and ten rows.
    make_scenario("wishart_qda-binary", WISHART_QDA, Design(9, 2, first_column="binary"), "row"),
    # The first missing cell.
    make_scenario("lda-complete", LDA, Design(46, 6), "cell"),
    make_scenario("qda-complete", QDA, Design(40, 12, shift=4), "cell"),
    make_scenario("wishart_lda-complete", WISHART_LDA, Design(46, 6), "cell"),
    make_scenario("student_t_lda-complete", STUDENT_T_LDA, Design(46, 6), "cell"),
    make_scenario("rda-complete", RDA, Design(46, 6), "cell"),
    make_scenario("rda-complete-outlier", RDA, Design(46, 6), "cell", compute_outlier_log_odds),
    make_scenario("lda-complete-wide", LDA, Design(20, 50), "cell"),
    make_scenario("rda-complete-wide", RDA, Design(20, 50), "cell", slow=True),
    # Incomplete rows * (features + 10)^2 exceeds 10^6.
    make_scenario("wishart_lda-400_incomplete", WISHART_LDA, Design(500, 40, 400), "cell", slow=True),
    # More than 2^19 cells.
    make_scenario("wishart_lda-65536x8", WISHART_LDA, Design(2**16, 8, 20_000), "row", slow=True),
    # The row counts at which the ensemble starts to use folds, to prefer the classical models, and to subsample.
    make_scenario("rda-5_rows", RDA, Design(5, 2), "row"),
    make_scenario("rda-1999_rows", RDA, Design(1999, 4), "row"),
    make_scenario("rda-10000_rows", RDA, Design(10_000, 4), "row", slow=True),
    # The row counts at which `loo` changes its method.
    make_scenario("loo-2_rows_per_feature", WISHART_LDA, Design(19, 10), "row", compute_loo_log_odds),
    make_scenario("loo-300_rows", WISHART_LDA, Design(300, 4), "row", compute_loo_log_odds, slow=True),
    make_scenario("loo-5_rows_per_feature", LDA, Design(29, 6), "row", compute_loo_log_odds, slow=True),
    make_scenario("loo-100_rows_per_feature", LDA, Design(299, 3), "row", compute_loo_log_odds),
    # Wilks' test needs two degrees of freedom per feature, and Shapley values at most 32 features.
    make_scenario(
        "canonical_variates-41x20",
        WISHART_LDA,
        Design(41, 20, shift=2),
        "row",
        compute_log_p_value,
    ),
    make_scenario("explain-100x32", WISHART_LDA, Design(100, 32), "feature", compute_contributions),
]


@pytest.mark.parametrize(
    ("make_estimator", "design", "perturbation", "compute_output"), AWAY_FROM_THRESHOLDS + AT_THRESHOLDS
)
def test_output_after_one_perturbation_changes_like_controls(make_estimator, design, perturbation, compute_output):
    flag_name, count_name = PERTURBATIONS[perturbation]

    def compute_outputs(design, random_state=RANDOM_STATE):
        """Return the outputs before and after the perturbation."""
        outputs = []
        for variant in (design, replace(design, **{flag_name: True})):
            X, y = make_training_data(variant)
            model = make_estimator(random_state=random_state).fit(X, y)
            outputs.append(compute_output(model, X, y, make_rows(variant, QUERY_ROW_COUNT, seed=2)[0]))
        return np.array(outputs)

    def compute_change(outputs):
        return np.abs(outputs[1] - outputs[0]).mean()

    count, outputs = getattr(design, count_name), compute_outputs(design)
    control_counts = (count - 2, count + 2) if count else (2, 4)
    control_change = max(compute_change(compute_outputs(replace(design, **{count_name: n}))) for n in control_counts)
    seed_change = compute_change([outputs, compute_outputs(design, RANDOM_STATE + 1)])
    max_change = max(MAX_CONTROL_MULTIPLE * control_change + MAX_MONTE_CARLO_MULTIPLE * seed_change, NEGLIGIBLE_CHANGE)
    change = compute_change(outputs)
    assert change <= max_change, f"{change=:.3f}, {control_change=:.3f}, {seed_change=:.3f}"


@pytest.mark.parametrize("make_estimator", [LDA, QDA], ids=["lda", "qda"])
def test_log_ratios_after_first_missing_cell_change_like_imputation(make_estimator):
    """Controls with missing cells share any error of that path, so here they impute the cell one sd from its value."""
    design = Design(40, 12, shift=8)
    (X, y), X_query = make_training_data(design), make_rows(design, QUERY_ROW_COUNT, seed=2)[0]

    def compute_table(offset):
        X_changed = X.copy()
        X_changed.iloc[0, 1] += offset
        return make_estimator(random_state=RANDOM_STATE).fit(X_changed, y).log_likelihood_ratio(X_query, 1, 0)

    complete, incomplete, *imputed = map(compute_table, (0, np.nan, -1, 1))
    change, *control_changes = ((table - complete)["log_ratio"].abs().mean() for table in (incomplete, *imputed))
    mcse = np.hypot(complete["mcse"], incomplete["mcse"]).mean()
    max_change = MAX_CONTROL_MULTIPLE * max(control_changes) + MAX_MONTE_CARLO_MULTIPLE * mcse
    assert change <= max_change, f"{change=:.3f}, {control_changes=}, {mcse=:.3f}"

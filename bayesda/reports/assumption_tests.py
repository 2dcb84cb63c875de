"""Select, run and tabulate the tests of assumptions that apply to a fit."""

import numpy as np
import pandas as pd

from bayesda.inference.fit import Fit
from bayesda.reports.effective_statistics import count_independent_rows
from bayesda.resampling.groups import find_groups
from bayesda.statistics.rows import Rows
from bayesda.utils.arrays import Array
from bayesda.utils.constants import SUBSAMPLE_ROW_COUNT
from bayesda.validation.assumptions import run_shape_tests
from bayesda.validation.clusters import run_cluster_test
from bayesda.validation.covariances import run_collinearity_test, run_equal_covariance_tests
from bayesda.validation.missingness import run_missingness_test
from bayesda.validation.results import AssumptionTest


def _select_numeric_columns(fit: Fit, excluded_names: tuple[str, ...] = ()) -> Array:
    columns = fit.columns
    is_excluded = columns.is_indicator | columns.get_coded_mask([*columns.binary_values, *excluded_names])
    return fit.space.column_indices[~is_excluded[fit.space.column_indices]]


def _sample_independent_rows(fit: Fit, rows: Rows) -> Rows:
    """Return a random sample of each class, with at most one row from each group or set of duplicates."""
    rows = fit.preprocess_rows(rows)
    rng = np.random.default_rng(0)
    order = rng.permutation(np.flatnonzero(rows.weights))
    rows = rows.take(np.concatenate([order[rows.codes[order] == k][:SUBSAMPLE_ROW_COUNT] for k in fit.class_order]))
    groups = find_groups(rows, fit.require_statistics(), fit.space)
    if not groups.is_indivisible:
        return rows
    return rows.take(np.unique(groups.ids * len(fit.labels) + rows.codes, return_index=True)[1])


def run_assumption_tests(fit: Fit, rows: Rows | None) -> dict[str, AssumptionTest]:
    """Return the tests that could be run, by name. Those of shape and of clusters need the training `rows`."""
    if (statistics := fit.statistics) is None:
        return {}
    violations, is_gaussian = fit.assessment.violations, fit.posterior.nu is None
    independent_counts = count_independent_rows(fit, rows)
    sample = None if rows is None else _sample_independent_rows(fit, rows)
    tests: dict[str, AssumptionTest | None] = {}
    if fit.ensemble is None and fit.posterior.shared:
        excluded_names = violations.discrete
        if sample is None and is_gaussian:  # the correction for kurtosis needs the rows
            excluded_names += violations.skewed + violations.heavy_tailed
        tests["covariances"], tests["variances"] = run_equal_covariance_tests(
            statistics, _select_numeric_columns(fit, excluded_names), independent_counts, sample
        )
    if sample is not None:
        continuous_indices = _select_numeric_columns(fit, violations.discrete)
        tests["skewness"], kurtosis_test = run_shape_tests(sample, continuous_indices)
        tests["kurtosis"] = kurtosis_test if is_gaussian else None
        tests["clusters"] = run_cluster_test(sample, continuous_indices, len(fit.labels))
    df = (independent_counts - 1).clip(0).sum()
    tests["collinearity"] = run_collinearity_test(statistics, _select_numeric_columns(fit), df)
    if statistics.missing is not None:
        column_indices = fit.first_coded_column_indices
        tests["missingness"] = run_missingness_test(statistics, column_indices, independent_counts)
    return {name: test for name, test in tests.items() if test is not None}


def tabulate_assumption_tests(fit: Fit, tests: dict[str, AssumptionTest]) -> pd.DataFrame:
    """Return one row per test; see `Summary.assumptions`."""
    names = np.array(fit.columns.input_names, object)[fit.columns.input_indices]
    records = [
        (
            test.column_count,
            None if test.column_index is None else names[test.column_index],
            test.statistic,
            test.p_value,
        )
        for test in tests.values()
    ]
    return pd.DataFrame(
        records, pd.Index(list(tests), name="test"), ["feature_count", "feature", "statistic", "p_value"]
    )

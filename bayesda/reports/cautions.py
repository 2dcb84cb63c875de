"""The cautions of `summary`. Each states a finding, the columns or classes that it concerns, and a remedy."""

import re
from dataclasses import replace
from difflib import get_close_matches

import numpy as np

from bayesda.inference.fit import Fit
from bayesda.scoring.discriminant_scores import compute_row_weights
from bayesda.statistics.rows import Rows
from bayesda.tables.table import Table
from bayesda.utils.arrays import Array
from bayesda.utils.constants import FALSE_ALARM_RATE, SMALL_SAMPLE_ROW_COUNT
from bayesda.utils.messages import format_names, name_items
from bayesda.validation.assumptions import AssumptionViolations
from bayesda.validation.results import AssumptionTest

# Under nu = 4, about 5% of rows have a Student-t weight below this value.
_OUTLIER_WEIGHT_THRESHOLD = 0.25


def get_input_names(fit: Fit, column_indices: Array) -> list[str]:
    """Return the distinct names of the input columns to which the coded columns `column_indices` belong."""
    return list(dict.fromkeys(fit.columns.input_names[j] for j in fit.columns.input_indices[column_indices]))


def _name_columns(fit: Fit, column_indices: Array, *verbs: str) -> str:
    return name_items("column", get_input_names(fit, column_indices), *verbs)


def _name_classes(fit: Fit, class_mask: Array, *verbs: str) -> str:
    return name_items("class", fit.labels[fit.class_order][class_mask[fit.class_order]], *verbs)


def _describe_non_normality(fit: Fit, findings: dict[str, AssumptionTest]) -> list[str]:
    is_student_t, violations = fit.posterior.nu is not None, fit.assessment.violations
    if fit.assessment.is_overconfident:
        return [fit.assessment.describe_misfit(is_student_t=is_student_t)]
    # Fitting imputes noise for missing values, so it can miss a violation in the observed values.
    known_names = violations.skewed + violations.heavy_tailed
    new_names = {
        test_name: tuple(name for name in get_input_names(fit, test.flagged_indices) if name not in known_names)
        for test_name, test in findings.items()
    }
    violations |= AssumptionViolations(skewed=new_names.get("skewness", ()), heavy_tailed=new_names.get("kurtosis", ()))
    phrases = replace(
        violations,
        heavy_tailed=() if is_student_t else violations.heavy_tailed,
        has_near_duplicates=False,
    ).describe_shape_violations()
    if not phrases:
        return []
    remedies = {
        "converting a column with few distinct values to a categorical dtype": violations.discrete,
        "transforming a skewed column, for example to logarithms": violations.skewed,
        "using likelihood=bayesda.StudentT() for heavy tails": violations.heavy_tailed and not is_student_t,
    }
    advice = (
        f"Consider {', or '.join(remedy for remedy, applies in remedies.items() if applies)}. "
        "For prediction, BayesianRDA depends less on the assumption."
        if fit.ensemble is None
        else "The class probabilities are calibrated by cross-validation, so they are less affected."
    )
    return [
        f"The classes do not follow a {'Student-t' if is_student_t else 'Gaussian'} distribution: the data show "
        f"{'; '.join(phrases)}. The tests, distances and weights assume that distribution, so their p-values and "
        f"intervals are approximate. {advice}"
    ]


def _describe_dependent_rows(fit: Fit, has_groups: bool) -> list[str]:
    violations, cautions = fit.assessment.violations, []
    if has_groups and fit.replicates is None:
        cautions.append(
            "The model was fitted without groups, so its probabilities and the intervals of its weights treat "
            "replicates as independent. The means, tests, distances and error rate above do allow for the groups. "
            "Pass groups to fit too."
        )
    elif violations.has_near_duplicates and not has_groups:
        cautions.append(
            "The rows do not appear to be independent: they form sets of similar rows, as when each specimen is "
            "measured several times. If they are replicates, the intervals above are too narrow and the error rate is "
            "too low. Pass groups=, with the specimen of each row, to both fit and summary."
        )
    if (repeat_factor := violations.max_repeat_factor) > 1:
        cautions.append(
            f"Duplicate rows or sample_weight count the observations of a class up to {repeat_factor:.2g} times on "
            "average. The means, tests, distances and error rate allow for this, but the intervals of the weights are "
            "too narrow. Remove the duplicates unless they are separate observations."
        )
    return cautions


def _describe_unequal_covariances(fit: Fit, findings: dict[str, AssumptionTest]) -> list[str]:
    if (finding := findings.get("variances") or findings.get("covariances")) is None:
        return []
    if (sd := finding.class_values) is None:
        evidence = (
            f"Box's M test rejects this (p < {FALSE_ALARM_RATE:g}). The largest difference is in the covariance of the "
            f"{_name_columns(fit, finding.flagged_indices)}."
        )
    else:
        low, high = np.nanargmin(sd), np.nanargmax(sd)
        evidence = (
            f"the variances differ in the {_name_columns(fit, finding.flagged_indices)} (Bartlett's test, "
            f"p < {FALSE_ALARM_RATE:g}). The standard deviation of "
            f"{format_names(get_input_names(fit, finding.flagged_indices[:1]))} is {sd[low]:.3g} in class "
            f"{format_names(fit.labels[[low]])} and {sd[high]:.3g} in class {format_names(fit.labels[[high]])}."
        )
    return [
        f"LDA assumes that the classes have equal covariance matrices, but {evidence} BayesianQDA and BayesianRDA "
        "allow unequal covariances; use bayesda.compare to check whether they predict better."
    ]


def _describe_collinearity(fit: Fit, finding: AssumptionTest | None) -> list[str]:
    if finding is None:
        return []
    return [
        f"The {_name_columns(fit, finding.flagged_indices, 'is', 'are')} nearly collinear with other columns within "
        f"the classes (the largest variance inflation factor is {finding.statistic:,.0f}). The weights of collinear "
        "columns are imprecise, and should not be interpreted one at a time. Predictions are usually unaffected. To "
        "interpret the weights, remove a column that the others nearly determine, such as a total or the largest of "
        "several percentages that sum to about 100, or replace similar columns by their mean and differences."
    ]


def _describe_clusters(fit: Fit, finding: AssumptionTest | None) -> list[str]:
    if finding is None:
        return []
    classes = _name_classes(fit, np.asarray(finding.class_values) == 1, "consists", "each consist")
    alternative = (
        " BayesianRDA does not model the clusters either, but it calibrates its probabilities by cross-validation."
    )
    return [
        f"The {classes} of several separate clusters (p < {FALSE_ALARM_RATE:g}), most clearly in the "
        f"{_name_columns(fit, finding.flagged_indices)}. The model describes each class by a single "
        "mean and covariance matrix, so it may classify poorly. Label the clusters as separate classes, and add up "
        f"their predicted probabilities.{alternative if fit.ensemble is None else ''}"
    ]


def _describe_unequal_missingness(fit: Fit, finding: AssumptionTest | None) -> list[str]:
    if finding is None:
        return []
    column_indices, fractions = finding.flagged_indices, np.asarray(finding.class_values)
    low, high = np.nanargmin(fractions), np.nanargmax(fractions)
    is_categorical = fit.columns.is_indicator[column_indices]
    advice = []
    if not is_categorical.all():
        advice.append(
            "If values are missing because they are low or high, as below a detection limit, the class means are "
            "biased. In that case, replace them by a value such as half the detection limit."
        )
    if is_categorical.any():
        advice.append("If a missing category has a meaning, such as 'not applicable', give it a level.")
    if fit.ensemble is None:
        advice.append("If new rows will have missing values for the same reason, BayesianRDA can use that as evidence.")
    return [
        f"The proportion of missing values differs between the classes in the "
        f"{_name_columns(fit, column_indices)} (Fisher's exact test, p < {FALSE_ALARM_RATE:g}). In "
        f"{format_names(get_input_names(fit, column_indices[:1]))} it is {fractions[high]:.0%} in class "
        f"{format_names(fit.labels[[high]])} and {abs(fractions[low]):.0%} in class "
        f"{format_names(fit.labels[[low]])}. {' '.join(advice)}"
    ]


def _describe_missing_values(fit: Fit, finding: AssumptionTest | None) -> list[str]:
    statistics, column_indices = fit.require_statistics(), fit.space.column_indices
    cautions = _describe_unequal_missingness(fit, finding)
    if len(informative_indices := fit.find_informative_missingness()):
        cautions.append(
            f"Whether a value is missing in the {_name_columns(fit, column_indices[informative_indices])} is used to "
            "predict the class, also in the error rate. If new rows will have missing values for other reasons, the "
            "predictions will be biased. In that case, use BayesianLDA or BayesianQDA, which ignore the pattern of "
            "missing values."
        )
    is_unmeasured = (statistics.observed.counts[:, column_indices] == 0) & (statistics.counts > 0)[:, None]
    if is_unmeasured.any():
        cautions.append(
            f"The {_name_columns(fit, column_indices[is_unmeasured.any(axis=0)], 'was', 'were')} never observed in "
            f"{_name_classes(fit, is_unmeasured.any(axis=1))}, so the model's mean there is not based on measurements. "
            "Obtain some measurements, or remove such columns."
        )
    return cautions


def _describe_suspicious_labels(fit: Fit) -> list[str]:
    """Flag a class of one row if its label resembles that of a large class, or if all the other classes are large."""
    counts = fit.require_statistics().counts if fit.replicates is None else fit.replicates.class_row_counts
    is_singleton, is_large = np.isclose(counts, 1), counts >= SMALL_SAMPLE_ROW_COUNT
    are_others_large = is_singleton.sum() <= is_large.sum() and (is_singleton | is_large | (counts == 0)).all()
    cautions = []
    for label in fit.labels[fit.class_order][is_singleton[fit.class_order]]:
        text = str(label).casefold()
        # Labels that differ only in their digits are ordinary codes, such as "site 11" and "site 12".
        candidates = {
            str(other).casefold(): other
            for other in fit.labels[is_large]
            if re.sub(r"\d", "", str(other).casefold()) != re.sub(r"\d", "", text)
        }
        matches = [candidates[match] for match in get_close_matches(text, candidates, n=1)]
        if matches or are_others_large:
            cautions.append(
                f"The class {format_names([label])} has only one row, so its label may be a typing error"
                f"{f' for {format_names(matches)}' if matches else ''}. Correct the label, or remove the row."
            )
    return cautions


def _describe_outliers(fit: Fit, training: tuple[Table, Rows] | None) -> list[str]:
    if fit.outlier_replacement is not None:
        return [
            f"Extreme outliers in the {_name_columns(fit, np.array(fit.outlier_replacement.columns))} were replaced "
            "by the median of their class, also in the table of means. Check those values in the original data."
        ]
    if training is None or fit.posterior.nu is None:
        return []
    table, rows = training
    weights = compute_row_weights(fit, table, rows.codes)[rows.weights > 0].sort_values()
    if not len(names := weights.index[weights < _OUTLIER_WEIGHT_THRESHOLD]):
        return []
    return [
        f"The {name_items('row', names, 'lies', 'lie')} far from the class mean, with a weight below "
        f"{_OUTLIER_WEIGHT_THRESHOLD:g} in the Student-t fit, where a typical row has about 1. Check such rows for "
        "errors; row_weights(X, y) gives all the weights."
    ]


def list_cautions(fit: Fit, training: tuple[Table, Rows] | None, tests: dict[str, AssumptionTest]) -> list[str]:
    """Return a caution for each violated assumption, given the `tests` of `run_assumption_tests`."""
    rows = None if training is None else training[1]
    has_groups = fit.replicates is not None or (rows is not None and rows.groups is not None)
    findings = {name: test for name, test in tests.items() if len(test.flagged_indices)}
    cautions = [*_describe_non_normality(fit, findings), *_describe_dependent_rows(fit, has_groups)]
    if fit.statistics is not None:
        cautions += _describe_suspicious_labels(fit)
        cautions += _describe_unequal_covariances(fit, findings)
        cautions += _describe_clusters(fit, findings.get("clusters"))
        cautions += _describe_collinearity(fit, findings.get("collinearity"))
        if fit.statistics.missing is not None:
            cautions += _describe_missing_values(fit, findings.get("missingness"))
    cautions += _describe_outliers(fit, training)
    if (run := fit.posterior.base.run) is not None and not run.diagnostics.has_converged:
        cautions.append(
            "The sampler has not converged, so the probabilities, the weights and their intervals are unreliable. "
            "Refit the model with a larger value of draws."
        )
    return cautions

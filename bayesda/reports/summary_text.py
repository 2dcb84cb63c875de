"""The sections of `summary`, written for an analyst who knows classical LDA, and their plain and HTML rendering."""

from collections.abc import Mapping
from html import escape
from textwrap import fill
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri
from scipy.stats import false_discovery_control

from bayesda.inference.fit import Fit
from bayesda.reports.canonical_variates import DiscriminantFunctions
from bayesda.reports.cautions import get_input_names
from bayesda.reports.dimensionality import has_few_rows_per_feature
from bayesda.reports.error_rate import compute_class_weights
from bayesda.scoring.intervals import Interval
from bayesda.statistics.rows import Rows
from bayesda.statistics.weights import are_relative_weights
from bayesda.utils.arrays import Array
from bayesda.utils.constants import FALSE_ALARM_RATE, MAX_DISPLAYED_ITEMS, SIGNIFICANCE_LEVEL, SMALL_SAMPLE_ROW_COUNT
from bayesda.utils.messages import format_names, join_names, name_items
from bayesda.validation.covariances import LARGE_VARIANCE_INFLATION, find_complete_columns

_LINE_WIDTH = 100
# A table with more rows is truncated to `MAX_DISPLAYED_ITEMS`.
_MAX_TABLE_ROWS = 5 * MAX_DISPLAYED_ITEMS
# The printed name of each row of `Summary.assumptions`, and of its statistic.
_ASSUMPTION_LABELS = {
    "covariances": ("equal covariances (Box)", "M"),
    "variances": ("equal variances (Bartlett)", "ratio"),
    "skewness": ("no skewness (D'Agostino)", "skewness"),
    "kurtosis": ("no heavy tails (Anscombe-Glynn)", "excess kurtosis"),
    "clusters": ("no clusters within a class", "classes"),
    "collinearity": (f"variance inflation at most {LARGE_VARIANCE_INFLATION:g}", "VIF"),
    "missingness": ("equal missingness (Fisher)", "difference"),
}

# A paragraph, a bulleted list, or a table of formatted cells.
type Block = str | list[str] | pd.DataFrame


class Section(NamedTuple):
    """A heading and the blocks under it. Empty paragraphs and lists are not displayed."""

    heading: str
    blocks: list[Block]


def render_text(sections: list[Section]) -> str:
    """Return the `sections` as plain text with underlined headings."""

    def render_block(block: Block) -> str:
        if isinstance(block, pd.DataFrame):
            return block.to_string()
        if isinstance(block, str):
            return fill(block, _LINE_WIDTH, break_on_hyphens=False)
        return "\n".join(
            fill(item, _LINE_WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
            for item in block
        )

    return "\n\n".join(
        f"{heading}\n{'-' * len(heading)}\n" + "\n\n".join(render_block(block) for block in blocks if len(block))
        for heading, blocks in sections
    )


def render_html(sections: list[Section]) -> str:
    """Return the `sections` as HTML, with all text escaped."""

    def render_block(block: Block) -> str:
        if isinstance(block, pd.DataFrame):
            return block.to_html()
        if isinstance(block, str):
            return f"<p>{escape(block)}</p>"
        return f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in block)}</ul>"

    body = "".join(
        f"<h4>{escape(heading)}</h4>{''.join(render_block(block) for block in blocks if len(block))}"
        for heading, blocks in sections
    )
    # These classes stop MathJax from typesetting a label that holds dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _format_percent(fraction: float) -> str:
    return f"{fraction:.2%}" if 0 < fraction < 0.001 else f"{fraction:.1%}"


def _format_number(value: float, decimals: int = 2) -> str:
    return "-" if np.isnan(value) else f"{value:z.{decimals}f}"


def _format_count(count: float) -> str:
    return f"{count:,.1f}".removesuffix(".0")


def _format_p_value(p_value: float) -> str:
    return "< 0.001" if p_value < 0.001 else _format_number(p_value, 3)


def _format_intervals(table: pd.DataFrame, decimals: int = 2) -> list[str]:
    """Format each row of `table` as "estimate (lower to upper)", or as the estimate alone if it has no bounds."""
    cells = table[["estimate", "lower", "upper"]].map(_format_number, decimals=decimals).to_numpy()
    return [estimate if lower == "-" else f"{estimate} ({lower} to {upper})" for estimate, lower, upper in cells]


def _make_table(columns: Mapping[str, object], index: pd.Index) -> pd.DataFrame:
    return pd.DataFrame({name: np.asarray(cells) for name, cells in columns.items()}, index.rename(None))


def _truncate_table(table: pd.DataFrame, attribute_name: str) -> tuple[pd.DataFrame, str]:
    """Return the rows of `table` to display, and a sentence on any that are omitted."""
    if len(table) <= _MAX_TABLE_ROWS:
        return table, ""
    return table.head(MAX_DISPLAYED_ITEMS), (
        f" The table shows {MAX_DISPLAYED_ITEMS} of the {len(table):,} rows of the attribute {attribute_name}."
    )


def describe_data(fit: Fit, name: str) -> list[str]:
    """Return a title with the size of the data, followed by one sentence for each special treatment of them."""
    feature_count = len(fit.columns.input_names) - len(fit.dropped_names)
    lines = [f"{name}: {len(fit.labels)} classes, {feature_count:,} feature{'s' * (feature_count != 1)}"]
    if fit.replicates is not None:
        lines[0] += f", {fit.replicates.class_row_counts.sum():,} rows in {fit.replicates.n_groups:,} groups"
        lines.append(
            f"Rows of the same group have a correlation of {fit.replicates.correlation:.2f}, so the effective sample "
            f"size is {fit.require_statistics().counts.sum():,.0f}."
        )
    elif fit.weight_sums is not None and fit.weight_sums.is_relative:
        lines[0] += f", weighted rows with an effective sample size of {fit.require_statistics().counts.sum():,.0f}"
    elif fit.statistics is not None:
        lines[0] += f", {fit.statistics.counts.sum():,.10g} rows"
    if fit.dropped_names:
        lines.append(
            f"The {name_items('column', fit.dropped_names, 'was', 'were')} dropped as empty, constant or redundant."
        )
    if codings := [f"{levels[1]!r} in {column!r}" for column, levels in fit.columns.levels.items() if len(levels) == 2]:
        lines.append(f"A feature with two levels is coded as 0 or 1, where 1 stands for {', '.join(codings)}.")
    if one_hot_names := list(fit.columns.one_hot_levels):
        lines.append(
            f"The categorical {name_items('feature', one_hot_names, 'has', 'have')} one indicator column per level. "
            "The weight of a level is relative to the most frequent level."
        )
    if fit.statistics is not None and fit.statistics.missing is not None:
        column_indices = fit.first_coded_column_indices
        fractions = 1 - fit.statistics.observed.counts[:, column_indices].sum(axis=0) / fit.statistics.counts.sum()
        order = np.argsort(-fractions, kind="stable")[: np.count_nonzero(~np.isclose(fractions, 0))]
        if len(order):
            lines.append(
                f"Of all values, {_format_percent(fractions.mean())} are missing, in the "
                f"{name_items('column', get_input_names(fit, column_indices[order]))}. Incomplete rows are used, on "
                "the assumption that values are missing at random (MAR)."
            )
    if len(informative_indices := fit.find_informative_missingness()):
        names = get_input_names(fit, fit.space.column_indices[informative_indices])
        lines.append(f"A missing value predicts the class, and so counts as evidence, in {join_names(names, 50)}.")
    if (nu := fit.posterior.nu) is not None:
        lines.append(
            f"The model has Student-t classes with about {np.median(nu):.3g} degrees of freedom. Distances and weights "
            "refer to their scale matrix instead of the covariance matrix."
        )
    return lines


def describe_classes(fit: Fit, classes: pd.DataFrame) -> Section:
    """Describe the class sizes and prior probabilities."""
    table, truncation = _truncate_table(classes, "classes")
    columns = {name.replace("_", " "): table[name].map(_format_count) for name in table if name != "probability"}
    columns["prior probability"] = table["probability"].map(_format_number, decimals=3)
    origin = "fixed in advance" if fit.proportions.is_fixed else "estimated from the training data"
    text = f"The prior probabilities of the classes were {origin}."
    if fit.statistics is not None:
        is_small = fit.statistics.counts[fit.class_order].round() < SMALL_SAMPLE_ROW_COUNT
        if is_small.any():
            text += (
                f" The {name_items('class', classes.index[is_small], 'has', 'have')} fewer than "
                f"{SMALL_SAMPLE_ROW_COUNT} independent rows, so the estimates for such a class are imprecise."
            )
    return Section("Classes", [text + truncation, _make_table(columns, table.index)])


def describe_means(fit: Fit, means: pd.DataFrame, rows: Rows | None, interval: Interval) -> Section:
    """Display the means with features in rows and classes in columns, rounded to two digits of the margin of error."""
    text = f"Each entry is the sample mean with its {100 * interval.prob:g}% confidence interval (Student's t)."
    if fit.columns.levels:
        text += " For a level of a categorical feature, it is the proportion with its Jeffreys interval."
    if rows is not None and rows.groups is not None:
        text += " The observations are the means of the groups."
    elif fit.replicates is not None:
        text += " Each group counts as one observation."
    class_count, feature_count = len(fit.labels), len(fit.columns)
    if feature_count > _MAX_TABLE_ROWS or class_count > MAX_DISPLAYED_ITEMS:
        text = f"The attribute means has a table of {class_count} classes by {feature_count:,} features. {text}"
        return Section("Class means", [text])
    cells, names = [], []
    statistics, input_indices = fit.require_statistics(), fit.columns.input_indices
    is_incomplete = ~find_complete_columns(statistics)
    is_incomplete &= np.diff(input_indices, append=-1) != 0  # the levels of a feature share their counts
    for j in range(feature_count):
        table = means.iloc[j::feature_count]
        margins = (table["upper"] - table["lower"]) / 2
        margin = margins[margins > 0].median() if (margins > 0).any() else 1
        cells.append(_format_intervals(table, max(1 - int(np.floor(np.log10(margin))), 0)))
        names.append(table.index[0][1])
        if is_incomplete[j]:
            cells.append([f"n = {_format_count(count)}" for count in table["rows"]])
            names.append(f"  ({fit.columns.input_names[input_indices[j]]} observed)")
    table = pd.DataFrame(cells, names, fit.labels[fit.class_order])
    return Section("Class means", [text, table])


def describe_dimensions(dimensions: pd.DataFrame) -> Section:
    """Describe the tests of the canonical variates."""
    heading, supported_count = "Test of equal class means", int(dimensions["supported"].sum())
    if dimensions["p_value"].isna().all():
        return Section(heading, ["The training rows are not available, or are too few, to test for a difference."])
    first, has_wilks_lambda = dimensions.iloc[0], dimensions["wilks_lambda"].notna().any()
    evidence = f"p {'= ' * int(first['p_value'] >= 0.001)}{_format_p_value(first['p_value'])}"
    if has_wilks_lambda:
        evidence = f"Wilks' lambda = {first['wilks_lambda']:.3g}, {evidence}"
    text = f"The class means {'differ' if supported_count else 'do not differ'} significantly ({evidence})."
    if supported_count and len(dimensions) > 1:
        text += (
            f" At the {SIGNIFICANCE_LEVEL:.0%} level, they differ along {supported_count} of the {len(dimensions)} "
            "canonical variates. Each row of the table tests a variate together with all later ones."
        )
    if not has_wilks_lambda:
        text += (
            " The pooled covariance matrix is singular or poorly estimated, so cross-validated canonical correlations "
            "are used in place of Wilks' lambda."
        )
    table, truncation = _truncate_table(dimensions, "dimensions")
    columns = {"canonical correlation": table["correlation"].map(_format_number, decimals=3)}
    if has_wilks_lambda:
        columns["Wilks' lambda"] = table["wilks_lambda"].map("{:#.3g}".format)
    columns["p-value"] = table["p_value"].map(_format_p_value)
    return Section(heading, [text + truncation, _make_table(columns, table.index.map("variate {}".format))])


def describe_anova(anova: pd.DataFrame) -> Section:
    """Display the test of each feature alone."""
    heading, tested = "Tests of single features", anova.dropna(subset="p_value")
    if tested.empty:
        return Section(heading, ["There are too few rows to test the features."])
    significant = tested[false_discovery_control(tested["p_value"]) < SIGNIFICANCE_LEVEL]
    text = (
        "Each feature is tested for equal class means by one-way analysis of variance, which ignores the other "
        f"features. Of the {len(tested):,} tests, {len(significant):,} "
        f"{'is' if len(significant) == 1 else 'are'} significant at a false discovery rate of {SIGNIFICANCE_LEVEL:.0%}."
    )
    if len(tested) > _MAX_TABLE_ROWS:
        return Section(heading, [f"{text} The attribute anova has the table."])
    columns = {
        "Wilks' lambda": tested["wilks_lambda"].map(_format_number, decimals=3),
        "F": tested["F"].map(_format_number),
        "df1": tested["df_between"],
        "df2": tested["df_within"].map(_format_count),
        "p-value": tested["p_value"].map(_format_p_value),
    }
    return Section(heading, [text, _make_table(columns, tested.index)])


def describe_separation(separation: pd.DataFrame) -> Section:
    """Display the distances between the classes in increasing order."""
    text = "The Mahalanobis distance between two class means is measured in pooled within-class standard deviations."
    has_estimates = separation["estimate"].notna().any()
    sorted_pairs = separation.sort_values("estimate" if has_estimates else "lower", kind="stable")
    table, truncation = _truncate_table(sorted_pairs, "separation")
    if has_estimates:
        text += " The estimates are corrected for the upward bias of the sample distance."
        columns = {"distance": _format_intervals(table)}
    else:
        text += " Only a lower bound can be estimated, because the pooled covariance matrix is singular or nearly so."
        columns = {"lower bound": list(table["lower"].map(_format_number))}
    text += " The closest pair is first." * (len(table) > 1)
    return Section("Distances between classes", [text + truncation, _make_table(columns, table.index)])


def describe_error(fit: Fit, error: pd.DataFrame | None, rows: Rows | None, interval: Interval) -> Section:
    """Describe the error rate, and compare it with that of always predicting the most probable class."""
    if error is None:
        return Section("Error rate", ["The error rate was not estimated; see the cautions."])
    result, class_weights = error.iloc[0], compute_class_weights(fit, rows)
    rate = (
        f"{_format_percent(result['estimate'])} ({100 * interval.prob:g}% interval "
        f"{_format_percent(result['lower'])} to {_format_percent(result['upper'])})"
    )
    if rows is None:
        text = (
            f"If the classes are Gaussian, the error rate on new rows is about {rate}. This was estimated by "
            "cross-validation on simulated rows; call summary(X, y) to use the training rows instead."
        )
    else:
        weightings = ["the rows weighted by sample_weight"] * are_relative_weights(rows.weights)
        weightings += ["the classes weighted by their prior probabilities"] * fit.proportions.is_fixed
        text = (
            f"In cross-validation{'' if rows.groups is None else ' that held out whole groups'}, "
            f"{result['misclassified']:,.0f} of {result['rows']:,.0f} rows "
            f"{'was' if result['misclassified'] == 1 else 'were'} misclassified. "
            f"{f'With {" and ".join(weightings)}, the' if weightings else 'The'} error rate is {rate}."
        )
    baseline_error = 1 - class_weights.max()
    text += f" Always predicting the most probable class would give an error rate of {_format_percent(baseline_error)}."
    if result["upper"] >= baseline_error:
        text += " The model is not clearly better than that."
    return Section("Error rate", [text])


def describe_functions(functions: DiscriminantFunctions, *, is_linear: bool) -> Section:
    """Display the centroids and, if the classifier `is_linear`, the coefficients and any cut-off."""
    coefficients, centroids, cutoff = functions
    ends = centroids.index[[centroids[1].argmax(), centroids[1].argmin()]]
    positive_label, negative_label = format_names(ends[:1]), format_names(ends[1:])

    def format_table(table: pd.DataFrame, template: str) -> pd.DataFrame:
        return _make_table(
            {f"variate {j}": table[j].map(template.format) for j in table.columns[:MAX_DISPLAYED_ITEMS]}, table.index
        )

    blocks: list[Block] = []
    if is_linear:
        text = (
            "A row's score is the constant plus the sum of each feature, in its original units, times its "
            "coefficient. The scores are those of transform(X), and are scaled to a within-class variance of 1."
        )
        if len(coefficients) - 1 <= _MAX_TABLE_ROWS:
            blocks += [text, format_table(coefficients, "{:z#.5g}")]
        else:
            blocks.append(f"{text} The attribute discriminant_function has the coefficients.")
    table, truncation = _truncate_table(centroids, "centroids")
    blocks += [
        f"A centroid is the score of the model's mean for a class. Class {positive_label} lies at the positive end of "
        f"the first variate, and class {negative_label} at the negative end.{truncation}",
        format_table(table, "{:z.3f}"),
    ]
    if is_linear and cutoff is not None:
        blocks.append(
            f"The cut-off is {cutoff:z.3f}, which allows for the prior probabilities: assign a row to class "
            f"{positive_label} if its score is higher, and otherwise to class {negative_label}. This rule approximates "
            "predict(X), which uses the full model and its uncertainty."
        )
    return Section(f"Discriminant function{'s' * (centroids.shape[1] > 1)}" if is_linear else "Class centroids", blocks)


def find_significant_weights(features: pd.DataFrame, interval: Interval) -> Array:
    """Return a mask of the weights that differ from 0, by the Benjamini-Hochberg procedure at `SIGNIFICANCE_LEVEL`.

    A weight's z score is its distance from 0 in units of the standard error that its nearer bound implies.
    """
    estimate, lower, upper = features[["estimate", "lower", "upper"]].to_numpy().T
    margins = np.where(estimate > 0, estimate - lower, upper - estimate)
    margins = np.where(margins > 0, margins, (upper - lower) / 2).clip(np.finfo(float).eps)
    p_values = 2 * ndtr(-np.abs(estimate) / margins * ndtri((1 + interval.prob) / 2))
    return (false_discovery_control(np.nan_to_num(p_values, nan=1)) < SIGNIFICANCE_LEVEL) & (lower * upper > 0)


def describe_weights(fit: Fit, features: pd.DataFrame | None, interval: Interval, *, variate_count: int) -> Section:
    """Display the standardized weights, and name the largest unless chance explains them."""
    heading = "Standardized weights"
    if features is None:
        reason = (
            "; see the cautions" if variate_count else ", because the data show no difference between the class means"
        )
        return Section(heading, [f"No weights are reported{reason}."])
    significant = features[find_significant_weights(features, interval)]
    definition = (
        "A standardized weight is the change in the first canonical variate when a feature increases by one "
        "within-class standard deviation and the others are fixed. The correlation is that of the feature with the "
        "variate within classes (the structure coefficient)."
    )
    criterion = f"significantly from 0 at a false discovery rate of {SIGNIFICANCE_LEVEL:.0%}"
    if significant.empty:
        text = (
            f"No single weight differs {criterion}. A weight measures what a feature adds to all the others, so "
            "correlated features can separate the classes together although none has a significant weight."
        )
    elif len(significant) == 1:
        text = f"Only the weight of {format_names(significant.index)} differs {criterion}."
    else:
        text = (
            f"Of the {len(features):,} weights, {len(significant):,} differ {criterion}. The largest of these belong "
            f"to {join_names(significant.index[:3])}."
        )
    if variate_count > 1:
        text += (
            f" This concerns only the first of {variate_count} significant variates; canonical_variates() has the "
            "weights of the others."
        )
    if has_few_rows_per_feature(fit) and fit.refit_cost == "slight":
        text += (
            " With so few rows per feature, modest differences are shrunk toward 0 together with the noise, so a small "
            "weight does not show that a feature is useless."
        )
    table, truncation = (
        (features, "")
        if len(features) <= _MAX_TABLE_ROWS
        else (significant.head(MAX_DISPLAYED_ITEMS), f" The attribute features has all {len(features):,} weights.")
    )
    if table.empty:
        return Section(heading, [text + truncation])
    columns = {"weight": _format_intervals(table), "correlation": table["correlation"].map(_format_number)}
    return Section(heading, [definition, _make_table(columns, table.index), text + truncation])


def describe_priors(fit: Fit, lines: list[str]) -> Section:
    """List the prior distributions or, for an ensemble, the averages of its members' settings."""
    if fit.ensemble is not None:
        text = (
            "BayesianRDA averages several discriminant models, with weights chosen by cross-validation. The values "
            "below are weighted averages over those models, as in the attribute learned_."
        )
        return Section("Model settings", [text, lines])
    text = "Settings that were not specified were estimated from the data. The attribute prior_ has the full priors."
    return Section("Prior distributions", [text * fit.can_refit, [line[0].upper() + line[1:] for line in lines]])


def describe_assumptions(fit: Fit, assumptions: pd.DataFrame, *, has_rows: bool) -> Section:
    """Display the tests of the assumptions."""
    text = (
        "No assumption could be tested."
        if assumptions.empty
        else "A test that is applied to each feature shows the most extreme one, with Bonferroni's correction."
    )
    if has_rows and fit.posterior.nu is None and {"covariances", "variances"} & set(assumptions.index):
        text += " The p-values of Box's and Bartlett's tests are corrected for kurtosis, unlike those of SPSS."
    if "covariances" in assumptions.index:
        text += " Box's test omits any feature with missing values, and any class with a singular covariance matrix."
        if np.isnan(assumptions.loc["covariances", "p_value"]):
            text += " It has no p-value here, because a class has too few rows for the correction."
    if not has_rows and fit.statistics is not None:
        text += (
            " The tests of skewness, heavy tails and clusters, and the correction of other tests for kurtosis, need "
            "the training rows: call summary(X, y)."
        )
    columns = {
        "features": assumptions["feature_count"],
        "most extreme": assumptions["feature"].fillna("-"),
        "statistic": [
            f"{_ASSUMPTION_LABELS[name][1]} = {_format_number(value, 0 if name == 'clusters' else 2)}"
            for name, value in assumptions["statistic"].items()
        ],
        "p-value": assumptions["p_value"].map(_format_p_value),
    }
    index = pd.Index([_ASSUMPTION_LABELS[name][0] for name in assumptions.index])
    return Section("Tests of assumptions", [text, _make_table(columns, index)])


def describe_cautions(cautions: list[str]) -> Section:
    """List the cautions, or state that there are none."""
    text = f"No violation of an assumption was both large and significant at the {FALSE_ALARM_RATE:.1%} level."
    return Section("Cautions", [cautions or text])

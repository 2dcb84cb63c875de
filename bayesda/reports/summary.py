"""The summary of a fitted model: its tables, and the order in which they are displayed."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayesda.dataset.replicates import Replicates
from bayesda.evaluation.held_out import TooFewRowsError
from bayesda.inference.fit import Fit
from bayesda.posterior.base import TooManyDrawsError
from bayesda.reports.assumption_tests import run_assumption_tests, tabulate_assumption_tests
from bayesda.reports.canonical_variates import compute_canonical_variates, compute_discriminant_functions
from bayesda.reports.cautions import list_cautions
from bayesda.reports.dimensionality import compute_dimension_table
from bayesda.reports.error_rate import list_reasons_rows_are_required, tabulate_error_rate
from bayesda.reports.parameters import tabulate_anova, tabulate_sample_means
from bayesda.reports.separation import tabulate_separation
from bayesda.reports.summary_text import (
    Section,
    describe_anova,
    describe_assumptions,
    describe_cautions,
    describe_classes,
    describe_data,
    describe_dimensions,
    describe_error,
    describe_functions,
    describe_means,
    describe_priors,
    describe_separation,
    describe_weights,
    render_html,
    render_text,
)
from bayesda.scoring.intervals import Interval
from bayesda.statistics.rows import Rows
from bayesda.tables.table import Table
from bayesda.validation.assumptions import ReplicationSums


@dataclass(frozen=True, repr=False, kw_only=True)
class Summary:
    """A report on a fitted model, returned by its `summary` method.

    Print it, or display it in a notebook, to read the report. The attributes hold the complete, unrounded tables.
    Classes are listed in the order of an ordered categorical `y`, and otherwise in sorted order.

    Attributes
    ----------
    classes : DataFrame
        The number of `rows` and the prior `probability` of each class. After a fit with `groups`, `effective_rows` is
        the effective sample size.
    means : DataFrame or None
        The sample mean (`estimate`) of each class and feature, with its Student-t confidence interval (`lower`,
        `upper`), the sample standard deviation (`sd`) and the number of independent observed values (`rows`). The index
        is (label, feature). No prior is used, so the values can differ from the model's `means_`. A level of a
        categorical feature has a proportion with a Jeffreys interval. With `groups`, the observations are the group
        means. None if the model has no training statistics.
    anova : DataFrame or None
        The test of equal class means for each feature alone, by one-way analysis of variance: `wilks_lambda`, `F`,
        `df_between`, `df_within` and `p_value`. The p-values are not adjusted for the number of features. None if
        `means` is None.
    dimensions : DataFrame
        The canonical `correlation`, `wilks_lambda` and `p_value` of each canonical variate, and whether it is
        `supported`, that is, significant at the 5% level.
    separation : DataFrame or None
        The Mahalanobis distance between each pair of classes, as returned by the `separation` method. None if there are
        too few rows.
    error : DataFrame or None
        The error rate, as returned by the `error_rate` method. None if it cannot be estimated; a caution says why.
    discriminant_function : DataFrame or None
        The unstandardized coefficients, with one row per feature, a last row "(constant)", and one column per supported
        variate. They give the scores of `transform`. None unless the model is LDA and a variate is supported.
    centroids : DataFrame or None
        The score of each class's posterior mean on each supported variate. None if no variate is supported.
    cutoff : float or None
        For LDA with two classes, the score at which they are equally probable, given their prior probabilities. A
        higher score indicates the class with the higher centroid. None wherever there is no such discriminant function.
    features : DataFrame or None
        Each feature's standardized weight on the first variate (`estimate`, `lower`, `upper`) and its within-class
        `correlation` with that variate, by decreasing absolute weight. None if no variate is supported, or if the
        posterior draws would not fit in memory.
    assumptions : DataFrame
        The `statistic` and `p_value` of each test of an assumption that could be run, and the number of features that
        it covers (`feature_count`). A test that is applied to each feature reports the most extreme `feature`, with
        Bonferroni's correction. The rows and their statistics are "covariances" (Box's M), "variances" (the ratio of
        the largest to the smallest class variance), "skewness", "kurtosis" (the excess kurtosis), "clusters" (the
        number of classes with clusters, without a p-value), "collinearity" (the variance inflation factor) and
        "missingness" (the range of the classes' fractions of missing values).
    cautions : list of str
        The violated assumptions and other problems, each with a remedy.
    title, priors, sampler : str
        Descriptions of the data, of the prior distributions, and of the algorithm with its convergence diagnostics.
    interval : object
        The probability (`prob`) and the `kind` of the intervals.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, Jeffreys
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> summary = BayesianLDA(Jeffreys()).fit(X, y).summary(X, y, ci_prob=0.95)
    >>> summary.means.loc[(0, "sepal length (cm)")].round(2).to_dict()
    {'estimate': 5.01, 'lower': 4.91, 'upper': 5.11, 'sd': 0.35, 'rows': 50.0}
    >>> summary.features.index[0]
    'petal length (cm)'
    """

    title: str
    classes: pd.DataFrame
    means: pd.DataFrame | None
    anova: pd.DataFrame | None
    dimensions: pd.DataFrame
    separation: pd.DataFrame | None
    error: pd.DataFrame | None
    discriminant_function: pd.DataFrame | None
    centroids: pd.DataFrame | None
    cutoff: float | None
    features: pd.DataFrame | None
    assumptions: pd.DataFrame
    cautions: list[str]
    priors: str
    sampler: str
    interval: Interval
    _sections: list[Section]

    def __repr__(self) -> str:
        return render_text(self._sections)

    def _repr_html_(self) -> str:
        return render_html(self._sections)


def _tabulate_classes(fit: Fit) -> pd.DataFrame:
    table = pd.DataFrame({"probability": fit.pi}, pd.Index(fit.labels, name="label"))
    if fit.statistics is not None:
        counts = fit.statistics.counts
        table.insert(0, "rows", counts if (counts % 1).any() else counts.astype(int))
    if fit.replicates is not None:
        table = table.rename(columns={"rows": "effective_rows"})
        table.insert(0, "rows", fit.replicates.class_row_counts)
    return table.iloc[fit.class_order]


def _tabulate_features(fit: Fit, dimensions: pd.DataFrame, interval: Interval) -> pd.DataFrame | None:
    if not dimensions["supported"].any():
        return None
    first_variate = compute_canonical_variates(fit, dimensions, interval, n_components=1).sel(component=1)
    table = pd.DataFrame(first_variate["standardized"].to_pandas()).rename_axis(columns=None)
    table["correlation"] = first_variate["structure"].sel(statistic="estimate")
    return table.sort_values("estimate", key=abs, ascending=False)


def _adjust_for_groups(fit: Fit, rows: Rows) -> Fit:
    """Return a copy of `fit` whose replication sums account for the within-group correlation of `rows`."""
    counts, rows = fit.require_statistics().counts, fit.preprocess_rows(rows)
    effective_counts = np.bincount(
        rows.codes, rows.weights * Replicates.estimate(rows).compute_weight_factors(rows), len(counts)
    )
    replication_sums = {
        label: ReplicationSums(n, n * n / effective_count)
        for label, n, effective_count in zip(fit.labels, counts, effective_counts, strict=True)
    }
    violations = replace(fit.assessment.violations, replication_sums=replication_sums)
    return replace(fit, assessment=replace(fit.assessment, violations=violations))


def _describe_prior(fit: Fit) -> list[str]:
    """Return one line per component of the prior, or per averaged hyperparameter of an ensemble."""
    if fit.ensemble is not None:
        table = fit.ensemble.average_hyperparameters().tabulate()
        return [f"{name} = {value:.2f}. {meaning}" for name, value, meaning in table.itertuples()]
    prior, regression = fit.posterior.base.prior, fit.posterior.categorical_regression
    lines = ["The priors are those of your own model."] if prior is None else prior.describe()
    if regression is None:
        return lines
    numeric_lines = lines if len(regression.layout.numeric_indices) else []
    return [
        *numeric_lines,
        "categorical features: the class effects, given the other features, are shrunk separately for each feature",
    ]


def _describe_sampling(fit: Fit) -> str:
    """Return one line for the algorithm, for each of its approximations, and for the diagnostics of any sampler."""
    monte_carlo, run = fit.posterior.monte_carlo, fit.posterior.base.run
    lines = [*fit.plan.describe(), *fit.predictive.describe_approximations()]
    if run is not None:
        lines.append(
            f"The sampler {'passed' if run.diagnostics.has_converged else 'failed'} its convergence checks, with "
            f"{monte_carlo.n_draws:,} draws in {monte_carlo.n_chains} chains ({run.diagnostics})."
        )
    return "\n".join(lines)


def build_summary(fit: Fit, name: str, training: tuple[Table, Rows] | None, interval: Interval) -> Summary:
    """Build the summary. If `training` is passed, the error rate is estimated by leave-one-out on its rows."""
    rows = None if training is None else training[1]
    has_unmodeled_groups = rows is not None and rows.groups is not None and fit.replicates is None
    adjusted_fit = _adjust_for_groups(fit, rows) if rows is not None and has_unmodeled_groups else fit
    dimensions = compute_dimension_table(adjusted_fit)
    supported_count = int(dimensions["supported"].sum())
    tests = run_assumption_tests(fit, rows)
    assumptions, cautions = tabulate_assumption_tests(fit, tests), list_cautions(fit, training, tests)
    separation = error = features = None
    try:
        features = _tabulate_features(fit, dimensions, interval)
    except TooManyDrawsError:
        cautions.append(
            "There are too many features to compute intervals for their weights. The model's attribute scalings_ has "
            "the point estimates."
        )
    try:
        separation = tabulate_separation(adjusted_fit, interval)
        if fit.statistics is None:
            cautions.append(
                "The model has no training statistics, which the tests and the error rate require. Pass X and y to "
                "bayesda.from_posterior."
            )
        elif rows is None and (reasons := list_reasons_rows_are_required(fit)):
            cautions.append(
                "The error rate cannot be estimated from the stored means and covariances, because the data have "
                f"{'; '.join(reasons)}. Call summary(X, y{'' if fit.replicates is None else ', groups=groups'}) with "
                "the training data."
            )
        else:
            error = tabulate_error_rate(fit, rows, interval)
    except TooFewRowsError as reason:
        cautions.append(str(reason))

    title, *data_notes = describe_data(fit, name)
    classes = _tabulate_classes(fit)
    means = None if fit.statistics is None else tabulate_sample_means(fit, rows, interval)
    anova = None if means is None else tabulate_anova(means, len(fit.labels))
    functions = compute_discriminant_functions(fit, supported_count) if supported_count else None
    linear_functions = functions if fit.ensemble is None and fit.posterior.shared else None
    priors = [*_describe_prior(fit), *(fit.proportions.describe() if fit.can_refit else [])]
    sampler = _describe_sampling(fit)

    interval_note = f"Intervals are {100 * interval.prob:g}% credible intervals unless stated otherwise (see ci_prob)."
    sections = [Section(title, [" ".join([*data_notes, interval_note])]), describe_classes(fit, classes)]
    if means is not None:
        sections.append(describe_means(fit, means, rows, interval))
    sections.append(describe_dimensions(dimensions))
    if anova is not None and len(anova) > 1:
        sections.append(describe_anova(anova))
    if separation is not None and supported_count:
        sections.append(describe_separation(separation))
    sections.append(describe_error(fit, error, rows, interval))
    if functions is not None:
        sections.append(describe_functions(functions, is_linear=linear_functions is not None))
    sections += [
        describe_weights(fit, features, interval, variate_count=supported_count),
        describe_assumptions(fit, assumptions, has_rows=rows is not None),
        describe_cautions(cautions),
        describe_priors(fit, priors),
        Section("Computation", [" ".join(sampler.splitlines())]),
    ]
    return Summary(
        title="\n".join([title, *data_notes]),
        classes=classes,
        means=means,
        anova=anova,
        dimensions=dimensions,
        separation=separation,
        error=error,
        discriminant_function=None if linear_functions is None else linear_functions.coefficients,
        centroids=None if functions is None else functions.centroids,
        cutoff=None if linear_functions is None else linear_functions.cutoff,
        features=features,
        assumptions=assumptions,
        cautions=cautions,
        priors="\n".join(priors),
        sampler=sampler,
        interval=interval,
        _sections=sections,
    )

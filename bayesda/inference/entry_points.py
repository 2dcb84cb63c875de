"""Entry points for fitting user data: read and validate it, call `pipeline.fit_model`, and warn about problems.

The estimators' `fit` calls `fit_table`, their `partial_fit` calls `add_batch`, and a fit to summarized or streamed data
calls `fit_statistics`. Internal refits need no validation or warnings, so they call `pipeline.fit_model` directly.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bayesda.dataset.outliers import OutlierCell, detect_outliers, detect_outliers_in_small_batch
from bayesda.dataset.passes import Dataset, DatasetProfile, normalize_weights, open_source, profile_dataset
from bayesda.dataset.replicates import Replicates, has_near_duplicates
from bayesda.dataset.source import InMemorySource, Source
from bayesda.ensemble.fitting import compute_sampling_rates
from bayesda.inference.assessment import assess_fit, assess_statistics
from bayesda.inference.config import FitConfig
from bayesda.inference.draw_limits import validate_sampler_limits
from bayesda.inference.fit import Fit
from bayesda.inference.generative_model import GenerativeModel
from bayesda.inference.grouped_fit import add_group_variance, select_grouped_columns
from bayesda.inference.pipeline import FitSetup, fit_model
from bayesda.latent.missing_values import validate_imputation_is_stable
from bayesda.latent.row_buffer import RowBuffer
from bayesda.latent.training_data import TrainingData, build_training_data, has_latent_variables
from bayesda.priors.proportions import DirichletProportions
from bayesda.statistics.merging import align_statistics, merge_statistics
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import Statistics, rotate_to_principal_axes, validate_problem_size
from bayesda.statistics.weights import WeightSums, compute_pooled_size
from bayesda.tables.classes import Classes, find_class_indices
from bayesda.tables.containers import is_dask
from bayesda.tables.labels import factorize_labels, format_label_name
from bayesda.utils.arrays import Array
from bayesda.utils.constants import BLOCK_SIZE, SUBSAMPLE_ROW_COUNT
from bayesda.utils.messages import DataWarning, format_names, warn
from bayesda.utils.progress import progress_bar
from bayesda.utils.threads import serial_blas
from bayesda.validation import input_checks
from bayesda.validation.assumptions import AssumptionViolations, ReplicationSums, find_assumption_violations

_GAUSSIAN_OUTLIER_ADVICE = (
    "Outliers distort the estimated means and covariances. Correct them, or use likelihood=bayesda.StudentT(), which "
    "downweights their rows, or BayesianRDA, which replaces them."
)
# A bootstrap resample repeats the average row twice, which must not trigger the advice to pass groups.
_MIN_REPEAT_FACTOR_TO_WARN = 2.5
_NEAR_DUPLICATES_MESSAGE = (
    "The rows appear to be replicates: they form small sets of similar rows, as when each subject is measured several "
    "times. They were treated as independent, so intervals are too narrow and cross-validated errors are too low. "
    "Pass groups=, with the subject of each row, to fit and to the reports."
)
_STUDENT_T_OUTLIER_ADVICE = (
    "StudentT downweights the rows that contain them. The method row_weights gives the weight of each row."
)


@progress_bar("Fitting")
def fit_table(config: FitConfig, X: Any, y: Any, sample_weight: Any, groups: Any = None) -> Fit:
    """Fit the model of `config` to the table `X` and labels `y`. See `BayesianLDA.fit` for the arguments."""
    if groups is not None and is_dask(X):
        raise ValueError(
            "groups cannot be used if X is a Dask collection. Load X into memory with X.compute(), or average the "
            "rows of each group in Dask and omit groups."
        )
    source = (
        open_source(X, y, sample_weight) if groups is None else InMemorySource.read(X, y, sample_weight, groups=groups)
    )
    # Fail before reading any rows if there are too many columns to sample. With no rows the default priors are
    # conjugate, so only a sampler that the user requested can fail here.
    requested_config = config.apply_default_priors(n_rows=0, n_features=source.n_columns)
    validate_sampler_limits(requested_config, source.n_columns, n_classes=1)
    # A table of one block gains nothing from BLAS threads, which busy-wait and compete with the library's threads.
    is_small = isinstance(source, InMemorySource) and source.table.data.size < BLOCK_SIZE
    with serial_blas() if is_small else nullcontext():
        return _fit_and_assess(config, source, format_label_name(y))


def _fit_and_assess(config: FitConfig, source: Source, label_name: str) -> Fit:
    source, weight_sums = normalize_weights(source)
    fit, profile, has_outliers = _fit_source(config, source, label_name, verbose=True)
    input_checks.warn_of_degenerate_columns(fit.require_statistics(), fit.space)
    input_checks.warn_of_identifier_columns(profile.head, fit.columns, profile.statistics.counts.sum())
    if fit.replicates is not None:  # the assessment assumes independent rows
        assert isinstance(source, InMemorySource)
        rows = source.read_rows(fit.labels)
        profile = profile_dataset(replace(source, weights=fit.replicates.compute_independent_weights(rows)))
    assessment = assess_fit(fit, fit.preprocess_rows(profile.get_sampled_rows(fit.labels)))
    has_repeated_rows = weight_sums is None and assessment.violations.max_repeat_factor >= _MIN_REPEAT_FACTOR_TO_WARN
    has_duplicates = fit.replicates is None and warn_of_near_duplicates(source, already_detected=has_repeated_rows)
    if has_duplicates and not has_repeated_rows:  # the assessment's sample lacks the row order that shows replicates
        assessment = replace(
            assessment, violations=assessment.violations | AssumptionViolations(has_near_duplicates=True)
        )
    # Outliers and duplicates are likelier causes of overconfidence, and have separate warnings.
    if assessment.is_overconfident and not (has_outliers or has_duplicates):
        warn(assessment.describe_misfit(is_student_t=fit.posterior.nu is not None), DataWarning)
    return _apply_weight_sums(replace(fit, assessment=assessment), weight_sums)


def fit_without_diagnostics(config: FitConfig, X: Any, y: Any, sample_weight: Any, groups: Any) -> Fit:
    """Fit as `fit_table` does, but with no assessment, warnings or progress bar, for a fit that is only scored."""
    with warnings.catch_warnings(action="ignore"):
        source, weight_sums = normalize_weights(InMemorySource.read(X, y, sample_weight, groups=groups))
        return _apply_weight_sums(_fit_source(config, source, "y", verbose=False)[0], weight_sums)


def warn_of_near_duplicates(source: Source, *, already_detected: bool = False) -> bool:
    """Warn if `source` has near-duplicate rows, and return whether it has.

    The search runs only on in-memory data, and is skipped if `already_detected` is true.
    """
    if has_duplicates := already_detected or (isinstance(source, InMemorySource) and has_near_duplicates(source)):
        warn(_NEAR_DUPLICATES_MESSAGE, DataWarning)
    return has_duplicates


def _fit_source(
    config: FitConfig, source: Source, label_name: str, *, verbose: bool
) -> tuple[Fit, DatasetProfile, bool]:
    """Read and validate `source`, detect outliers, and fit the model.

    Return the fit, the profile from the first pass over the data, and whether there were outliers. `label_name` is the
    name of `y` in messages.
    """
    replicates = None
    if isinstance(source, InMemorySource) and source.groups is not None and not np.ptp(source.groups):
        # The effect of a single group is common to all rows, so it induces no correlation between them.
        source = replace(source, groups=None)
    if isinstance(source, InMemorySource) and source.groups is not None:
        labels = factorize_labels(source.labels)[0]
        validate_problem_size(len(source.table), len(source.table.columns), len(labels))
        rows = source.read_rows(labels)
        replicates = Replicates.estimate(rows)
        if verbose:  # a cross-validation fold may have too few groups, which must not raise
            input_checks.validate_groups(rows)
        source = replace(source, weights=rows.weights * replicates.compute_weight_factors(rows))
    dataset, classes = _read_dataset(source, label_name)
    _validate_data(config, dataset.statistics, classes)

    outliers = detect_outliers(source, dataset.statistics, dataset.profile.class_subsamples)
    if outliers is not None and outliers.replacement is not None and config.kind == "rda":
        dataset = dataset.replace_outliers(outliers.replacement)
    training = build_training_data(dataset, config.student_t_model)
    if config.kind == "rda":  # the stacking weights are estimated on a sample of the rows
        sampling_rates = compute_sampling_rates(dataset.statistics)
        training = TrainingData(training.statistics, dataset.sample_rows(sampling_rates, config.seed), sampling_rates)
    if outliers is not None:
        input_checks.warn_of_outliers(outliers.cells, dataset.statistics.columns, _get_outlier_advice(config))
    if replicates is None:
        fit = fit_model(config, training, classes, verbose=verbose)
    else:
        effective_counts = replicates.compute_effective_counts(rows)
        space = select_grouped_columns(training.statistics, effective_counts)
        fit = add_group_variance(fit_model(config, training, classes, parent=space, verbose=verbose), effective_counts)
        if rows.has_multiclass_groups():
            fit = _set_proportions_from_rows(fit, rows)
    return (
        replace(fit, outlier_replacement=dataset.outlier_replacement, replicates=replicates),
        dataset.profile,
        outliers is not None,
    )


def _read_dataset(source: Source, label_name: str) -> tuple[Dataset, Classes]:
    """Make the first pass over `source`, and return the dataset and its classes."""
    dataset = Dataset.from_source(source)
    return dataset, Classes(dataset.profile.statistics.labels, dataset.profile.declared_order, name=label_name)


def _set_proportions_from_rows(fit: Fit, rows: Rows) -> Fit:
    """Recompute the class proportions from the weights of `rows` instead of the effective counts of the groups.

    This applies when a group has rows in several classes, as when a subject's label changes between visits.
    """
    if not isinstance(fit.proportions, DirichletProportions):
        return fit
    class_totals = np.bincount(rows.codes, rows.weights)
    counts = class_totals[class_totals > 0] * fit.proportions.counts.sum() / class_totals.sum()
    proportions = DirichletProportions(fit.proportions.concentration, counts)
    return replace(fit, proportions=proportions, training_proportions=proportions.mean)


def _apply_weight_sums(fit: Fit, weight_sums: WeightSums | None) -> Fit:
    """Record `weight_sums`. With relative weights, set the class proportions from the user's class totals."""
    if weight_sums is None or not weight_sums.is_relative:
        return replace(fit, weight_sums=weight_sums)
    assert fit.config is not None
    effective_sizes = (
        fit.proportions.counts if isinstance(fit.proportions, DirichletProportions) else fit.require_statistics().counts
    )
    class_totals = effective_sizes / weight_sums.compute_scales(fit.labels)
    counts = class_totals / class_totals.sum() * compute_pooled_size(class_totals, effective_sizes)
    dirichlet = DirichletProportions.resolve(fit.config.proportion_prior, fit.classes, fit.labels, counts)
    proportions = fit.proportions if fit.proportions.is_fixed else dirichlet
    return replace(fit, proportions=proportions, training_proportions=dirichlet.mean, weight_sums=weight_sums)


def resolve_model(config: FitConfig, source: InMemorySource, label_name: str) -> tuple[GenerativeModel, Rows]:
    """Return the generative model that `fit_table` would fit, and the training rows, without computing a posterior."""
    dataset, classes = _read_dataset(source, label_name)
    _validate_data(config, dataset.statistics, classes)
    setup = FitSetup.from_training_data(config, build_training_data(dataset, config.student_t_model), classes)
    return setup.build_problem(verbose=False).model, source.read_rows(dataset.statistics.labels)


@progress_bar("Fitting")
def fit_statistics(
    config: FitConfig,
    training: TrainingData,
    classes: Classes,
    violations: AssumptionViolations,
    weight_sums: WeightSums | None,
) -> Fit:
    """Fit the model of `config` to the sufficient statistics in `training`. See `BayesianLDA.fit_statistics`.

    `violations` are the assumption violations that were detected in the rows, if any were examined.
    """
    statistics = training.statistics
    _validate_data(config, statistics, classes)
    fit = fit_model(config, training, classes, verbose=True)
    input_checks.warn_of_degenerate_columns(statistics, fit.space)
    return _apply_weight_sums(replace(fit, assessment=assess_statistics(fit, violations)), weight_sums)


def _get_outlier_advice(config: FitConfig) -> str:
    if config.kind == "rda":
        return (
            "BayesianRDA replaced each outlier with the median of its class, except in a column whose outliers "
            "predict the class."
        )
    return _GAUSSIAN_OUTLIER_ADVICE if config.likelihood is None else _STUDENT_T_OUTLIER_ADVICE


def _validate_data(config: FitConfig, statistics: Statistics, classes: Classes) -> None:
    input_checks.validate_classes(statistics, classes)
    input_checks.validate_text_columns(statistics)
    max_components = min(len(classes.labels) - 1, len(statistics.columns))
    if (config.n_components or 0) > max_components:
        raise ValueError(
            f"n_components cannot exceed {max_components}, which is min(n_features, n_classes - 1); got "
            f"{config.n_components}."
        )


@dataclass(frozen=True)
class StreamState:
    """The state that `partial_fit` accumulates over batches.

    If `row_buffer` is not None, `statistics` are only approximate, and `build_training_data` finalizes them.
    """

    statistics: Statistics
    classes: Classes
    violations: AssumptionViolations
    weight_sums: WeightSums | None
    row_buffer: RowBuffer | None = None

    def scale_weights(self, compute_factors: Callable[[Array], Array]) -> StreamState:
        """Multiply the weights in each class by a factor. `compute_factors` maps labels (K,) to their factors (K,)."""
        replication_sums = {
            label: ReplicationSums(*np.multiply(sums, compute_factors(np.array([label])) ** [1, 2]).tolist())
            for label, sums in self.violations.replication_sums.items()
        }
        return replace(
            self,
            statistics=self.statistics.scale_weights(compute_factors(self.statistics.labels)),
            violations=replace(self.violations, replication_sums=replication_sums),
            row_buffer=self.row_buffer and self.row_buffer.scale_weights(compute_factors),
        )

    def build_training_data(self) -> TrainingData:
        """Return the training data of all batches so far, including any buffered rows."""
        return (
            TrainingData(self.statistics)
            if self.row_buffer is None
            else self.row_buffer.build_training_data(self.statistics)
        )


@progress_bar("Reading rows")
def add_batch(
    config: FitConfig, previous: StreamState | None, X: Any, y: Any, sample_weight: Any, declared_classes: Any
) -> StreamState:
    """Merge one batch into the `previous` state, and return the new state. See `BayesianLDA.partial_fit`.

    `previous` is None for the first batch. `declared_classes` is the `classes` argument of `partial_fit`.
    """
    if previous is not None and previous.row_buffer is None:
        validate_imputation_is_stable(
            previous.statistics,
            "The model is unchanged. A model does not keep its rows after fit, save or pickling, so pass all the "
            "batches to partial_fit of a new model, and save it only afterward.",
        )
    source = open_source(X, y, sample_weight, () if previous is None else previous.statistics.columns.levels)
    previous_sums = None
    if previous is not None and (source.has_weights or previous.weight_sums is not None):
        previous_sums = previous.weight_sums or WeightSums.from_unweighted(previous.statistics)
    source, weight_sums = normalize_weights(source, previous_sums)
    if previous and previous_sums and weight_sums and weight_sums.is_relative:
        previous = previous.scale_weights(partial(weight_sums.compute_rescaling, previous_sums))
    dataset, batch_classes = _read_dataset(source, format_label_name(y))
    profile, batch = dataset.profile, dataset.statistics
    statistics = batch if previous is None else merge_statistics(previous.statistics, batch)
    numeric_column_count = int((~statistics.columns.is_indicator).sum())
    validate_sampler_limits(
        config.apply_default_priors(statistics.counts.sum(), numeric_column_count),
        numeric_column_count,
        len(statistics.labels),
    )
    classes = _merge_classes(batch_classes if previous is None else previous.classes, batch_classes, declared_classes)
    if classes.is_closed:  # a declared class with no rows yet is fitted from its prior
        statistics = align_statistics(statistics, classes.labels, statistics.columns)

    outlier_cells: list[OutlierCell] = []
    if len(batch.labels) and (outliers := detect_outliers(source, batch, profile.class_subsamples)):
        outlier_cells = outliers.cells
    elif len(batch.labels) and previous is not None:
        outlier_cells = detect_outliers_in_small_batch(source, previous.statistics, batch)
    input_checks.warn_of_outliers(outlier_cells, batch.columns, _get_outlier_advice(config))
    if previous is None:
        input_checks.warn_of_identifier_columns(profile.head, batch.columns, batch.counts.sum())
    violations = AssumptionViolations() if previous is None else previous.violations
    # Only the start of a stream is examined, so that later batches cost only their sufficient statistics.
    if len(batch.labels) and (previous is None or previous.statistics.counts.sum() < SUBSAMPLE_ROW_COUNT):
        violations |= find_assumption_violations(profile.get_sampled_rows(batch.labels), batch)
    row_buffer = None
    if has_latent_variables(statistics, config.student_t_model):
        row_buffer = (
            RowBuffer(None, None) if previous is None else previous.row_buffer or RowBuffer(previous.statistics, None)
        )
        row_buffer = replace(row_buffer, student_t_model=config.student_t_model).add_dataset(dataset, statistics)
    return StreamState(rotate_to_principal_axes(statistics), classes, violations, weight_sums, row_buffer)


def _merge_classes(previous_classes: Classes, batch_classes: Classes, declared_classes: Any) -> Classes:
    observed_labels = np.union1d(previous_classes.labels, batch_classes.labels)
    classes = replace(batch_classes, labels=observed_labels, declared_order=previous_classes.declared_order)
    classes = classes.update_declared_order(batch_classes.declared_order)
    if declared_classes is None and not previous_classes.is_closed:
        return classes
    labels = (
        previous_classes.labels if declared_classes is None else factorize_labels(np.array(list(declared_classes)))[0]
    )
    if previous_classes.is_closed and not np.array_equal(labels, previous_classes.labels):
        raise ValueError(
            f"classes must be the same in every call to partial_fit; got {format_names(labels)}, but an earlier call "
            f"gave {format_names(previous_classes.labels)}."
        )
    find_class_indices(observed_labels, labels, "y")
    return replace(classes, labels=labels, is_closed=True)

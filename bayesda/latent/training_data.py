"""`TrainingData`, which every model is fitted to, and its construction from a dataset."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayesda.dataset.passes import Dataset
from bayesda.latent.expectation_maximization import LatentVariable, run_em
from bayesda.latent.imputation import ImputationModel
from bayesda.latent.missing_values import MissingValues, compute_complete_statistics
from bayesda.latent.student_t import StudentTModel
from bayesda.plan import ASYMPTOTIC_ROWS_PER_FEATURE, compute_max_buffered_rows
from bayesda.resampling.groups import ObservationGroups, find_groups
from bayesda.statistics.feature_space import FeatureSpace
from bayesda.statistics.merging import subtract_statistics
from bayesda.statistics.rows import Rows, compute_inclusion_probability, sample_row_indices
from bayesda.statistics.sufficient_statistics import Statistics, rotate_to_principal_axes
from bayesda.utils.arrays import Array


@dataclass(frozen=True)
class TrainingData:
    """The statistics of all training rows, and any rows that fitting needs. A fitted model stores no rows.

    Attributes
    ----------
    rows
        The rows, with their weights and any groups. None for a model that needs only the statistics.
    sampling_rates
        (K,): the rate at which each class's `rows` were sampled. None if they are all the rows.
    groups
        The `rows` that form each observation, ranked for assignment to folds. None until `assign_groups` is called.
    earlier_statistics
        For a stream with latent variables: the statistics of the rows that preceded `rows`.
    """

    statistics: Statistics
    rows: Rows | None = None
    sampling_rates: Array | None = None
    groups: ObservationGroups | None = None
    earlier_statistics: Statistics | None = None

    def require_rows(self) -> Rows:
        """Return `rows`, which must not be None."""
        assert self.rows is not None
        return self.rows

    def require_groups(self) -> ObservationGroups:
        """Return `groups`, which `assign_groups` must have set."""
        assert self.groups is not None
        return self.groups

    def assign_groups(self, space: FeatureSpace) -> TrainingData:
        """Return a copy with `groups` found and ranked in `space`."""
        return replace(self, groups=find_groups(self.require_rows(), self.statistics, space))

    def subsample_rows(self, rates: Array, seed: int) -> TrainingData:
        """Return a copy with `rows` sampled at the per-class `rates`, unless they are already a subsample."""
        if self.sampling_rates is not None:
            return self
        rows = self.require_rows()
        row_indices = sample_row_indices(rates, rows.codes, rows.weights, np.random.default_rng(seed))
        return TrainingData(self.statistics, rows.take(row_indices), rates)

    @property
    def is_sample(self) -> bool:
        """Return whether `rows` are a proper subset of the training rows."""
        return self.sampling_rates is not None and bool(self.sampling_rates.min() < 1)

    @property
    def _is_imputation_stable(self) -> bool:
        """Return whether every column is observed so often in every class that no row influences the imputation."""
        min_observed_count = self.statistics.observed.counts[:, self._imputation_model.units.column_indices].min()
        return bool(min_observed_count >= ASYMPTOTIC_ROWS_PER_FEATURE * len(self.statistics.columns))

    @cached_property
    def _imputation_model(self) -> ImputationModel:
        return ImputationModel.from_statistics(self.statistics)

    def compute_inclusion_probability(self) -> Array:
        """Return the probability (n,) with which each of `rows` was sampled."""
        rows = self.require_rows()
        rates = np.ones(len(self.statistics.labels)) if self.sampling_rates is None else self.sampling_rates
        return compute_inclusion_probability(rates, rows.codes, rows.weights)

    def exclude_fold(self, holdout_weights: Array, *, approximate: bool = False) -> TrainingData:
        """Return the data with `holdout_weights` (n,) subtracted from the weights. Wide data need all of their rows.

        Missing values are reimputed, because the held-out rows influenced their imputation. With `approximate`, EM
        starts from the current model, which removes that influence on the means and most of the remainder. In a
        subsample or a very large table, the other rows keep their imputed values.
        """
        rows, full_statistics = self.require_rows(), self.statistics
        training_rows, holdout_rows = (
            replace(rows, weights=rows.weights - holdout_weights),
            replace(rows, weights=holdout_weights),
        )
        uses_em = full_statistics.missing is not None and full_statistics.missing.imputed_scatter is not None
        if full_statistics.missing is None and full_statistics.factors is None:
            statistics = subtract_statistics(full_statistics, holdout_rows.summarize(full_statistics))
        elif uses_em and (self.is_sample or self._is_imputation_stable):
            statistics = subtract_statistics(
                full_statistics,
                self._imputation_model.compute_expected_statistics(
                    holdout_rows.take(holdout_weights > 0), full_statistics
                ),
            )
        elif not (uses_em and approximate):
            statistics = compute_complete_statistics(training_rows, full_statistics)
        else:
            statistics = compute_complete_statistics(training_rows, full_statistics, warm_start=self._imputation_model)
        return TrainingData(statistics, training_rows, self.sampling_rates)


def has_latent_variables(statistics: Statistics, student_t_model: StudentTModel | None) -> bool:
    """Return whether fitting needs rows, because the first-pass `statistics` are not sufficient."""
    return statistics.missing is not None or student_t_model is not None


def fit_latent_variables(
    rows: Rows, template: Statistics, student_t_model: StudentTModel | None, earlier: Statistics | None = None
) -> LatentVariable:
    """Run EM on `rows` in memory and the statistics of any `earlier` rows, in the classes and columns of `template`."""
    state = None if student_t_model is None else student_t_model.initialize_state(rows, template, earlier)
    return run_em(state or MissingValues.from_rows(rows, template, earlier), rows)


def build_training_data(dataset: Dataset, student_t_model: StudentTModel | None) -> TrainingData:
    """Return the expected statistics of `dataset`, with its rows if it has latent variables and fits in memory.

    For a larger dataset, EM runs on a subsample that is divided equally among the classes, and then on all batches.
    """
    template, row_counts = dataset.statistics, dataset.row_counts
    if not has_latent_variables(template, student_t_model):
        return TrainingData(rotate_to_principal_axes(template))
    max_row_count = compute_max_buffered_rows(len(template.columns))
    fits_in_memory, class_limit = row_counts.sum() <= max_row_count, max_row_count / len(row_counts)
    rates = np.where(fits_in_memory | (row_counts <= class_limit), 1, np.minimum(class_limit / template.counts, 0.999))
    rows = dataset.sample_rows(rates, seed=0)  # a rate of 1 selects every row
    state = fit_latent_variables(rows, template, student_t_model)
    if fits_in_memory:
        return TrainingData(rotate_to_principal_axes(state.statistics), rows)
    return TrainingData(run_em(state.extend_to_dataset(rows, template), dataset).statistics)

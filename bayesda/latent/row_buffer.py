"""The rows that a stream buffers for a Student-t likelihood or missing values, where EM also needs later rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bayesda.dataset.passes import Dataset
from bayesda.latent.missing_values import add_statistics
from bayesda.latent.student_t import StudentTModel
from bayesda.latent.training_data import TrainingData, build_training_data, fit_latent_variables
from bayesda.plan import compute_max_buffered_rows
from bayesda.statistics.merging import align_statistics
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import Statistics, rotate_to_principal_axes
from bayesda.statistics.weights import scale_weights
from bayesda.tables.columns import Columns
from bayesda.utils.arrays import Array


class _Batch(NamedTuple):
    """Rows, with the labels and columns that define their coding."""

    rows: Rows
    labels: Array
    columns: Columns

    def recode_rows(self, template: Statistics) -> Rows:
        values = self.rows.values
        if self.columns != template.columns:
            values = self.columns.get_recoding(template.columns).apply(values)
        return replace(self.rows, values=values, codes=np.searchsorted(template.labels, self.labels)[self.rows.codes])


@dataclass(frozen=True)
class RowBuffer:
    """The `earlier_statistics` of rows whose imputation is final, and the later `batches`, with `n_rows` in total."""

    earlier_statistics: Statistics | None
    student_t_model: StudentTModel | None
    batches: tuple[_Batch, ...] = ()
    n_rows: int = 0

    def add_dataset(self, dataset: Dataset, stream_statistics: Statistics) -> RowBuffer:
        """Buffer the rows of `dataset`, and reduce them to statistics if they exceed `compute_max_buffered_rows`.

        `stream_statistics` are the first-pass statistics of the stream, including `dataset`.
        """
        statistics, n_rows = dataset.statistics, int(dataset.row_counts.sum())
        max_row_count = compute_max_buffered_rows(len(stream_statistics.columns))
        if not n_rows:
            return self
        if n_rows > max_row_count:
            return replace(
                self,
                earlier_statistics=self._merge_with_earlier(
                    build_training_data(dataset, self.student_t_model).statistics
                ),
            )
        new_batch = _Batch(
            dataset.sample_rows(np.ones(len(statistics.labels)), seed=0), statistics.labels, statistics.columns
        )
        buffer = RowBuffer(
            self.earlier_statistics, self.student_t_model, (*self.batches, new_batch), self.n_rows + n_rows
        )
        if buffer.n_rows <= max_row_count:
            return buffer
        # This many rows are best imputed without the earlier statistics, whose imputation errors they would inherit.
        return RowBuffer(
            self._merge_with_earlier(
                replace(buffer, earlier_statistics=None).build_training_data(stream_statistics).statistics
            ),
            self.student_t_model,
        )

    def scale_weights(self, compute_factors: Callable[[Array], Array]) -> RowBuffer:
        """Multiply the weights in each class by a factor. `compute_factors` maps labels (K,) to their factors (K,)."""
        batches = []
        for batch in self.batches:
            weights = scale_weights(batch.rows.weights, compute_factors(batch.labels)[batch.rows.codes])
            batches.append(batch._replace(rows=replace(batch.rows, weights=weights)))
        earlier = self.earlier_statistics and self.earlier_statistics.scale_weights(
            compute_factors(self.earlier_statistics.labels)
        )
        return replace(self, earlier_statistics=earlier, batches=tuple(batches))

    def _merge_with_earlier(self, later_statistics: Statistics) -> Statistics:
        return (
            later_statistics
            if self.earlier_statistics is None
            else rotate_to_principal_axes(add_statistics(self.earlier_statistics, later_statistics))
        )

    def build_training_data(self, stream_statistics: Statistics) -> TrainingData:
        """Return the training data, in the classes and columns of `stream_statistics`."""
        earlier = (
            None
            if self.earlier_statistics is None
            else align_statistics(self.earlier_statistics, stream_statistics.labels, stream_statistics.columns)
        )
        if not self.batches:
            return TrainingData(earlier or stream_statistics)
        rows = Rows.concatenate([batch.recode_rows(stream_statistics) for batch in self.batches])
        statistics = fit_latent_variables(rows, stream_statistics, self.student_t_model, earlier).statistics
        return TrainingData(rotate_to_principal_axes(statistics), rows, earlier_statistics=earlier)

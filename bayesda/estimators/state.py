"""The fitted state of an estimator."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from bayesda import reports, scoring
from bayesda.inference.config import FitConfig
from bayesda.inference.entry_points import StreamState, fit_statistics
from bayesda.inference.fit import Fit
from bayesda.latent.training_data import TrainingData
from bayesda.statistics.sufficient_statistics import Statistics
from bayesda.statistics.weights import WeightSums
from bayesda.tables.classes import Classes
from bayesda.tables.columns import Columns

if TYPE_CHECKING:
    import xarray as xr


@dataclass
class FittedState:
    """The fitted state, which is replaced in one assignment so that a failure cannot leave it inconsistent.

    `partial_fit` sets only `pending_stream`. `finalized_fit` is then computed on first access to `fit`.
    """

    config: FitConfig | None
    classes: Classes
    columns: Columns
    weight_sums: WeightSums | None
    pending_stream: StreamState | None = None
    finalized_fit: Fit | None = None

    @classmethod
    def from_fit(cls, fit: Fit) -> FittedState:
        """Create the state for a finalized fit."""
        return cls(fit.config, fit.classes, fit.columns, fit.weight_sums, finalized_fit=fit)

    @classmethod
    def from_stream(cls, config: FitConfig, stream: StreamState) -> FittedState:
        """Create the state for the batches that `partial_fit` has accumulated."""
        return cls(config, stream.classes, stream.statistics.columns, stream.weight_sums, stream)

    @property
    def stream(self) -> StreamState:
        """The stream to which `partial_fit` adds the next batch."""
        if self.pending_stream is not None:
            return self.pending_stream
        if self.config is None or self.fit.statistics is None:
            raise ValueError("A posterior from your own model cannot be updated. Sample it again with all the rows.")
        if self.fit.replicates is not None:
            raise ValueError(
                "This model was fitted with groups, and partial_fit cannot tell which groups new rows belong to. "
                "Call fit with all the rows and their groups."
            )
        return StreamState(self.fit.statistics, self.classes, self.fit.assessment.violations, self.weight_sums)

    @cached_property
    def _training_data(self) -> TrainingData:
        return self.stream.build_training_data()

    @property
    def finalized_statistics(self) -> Statistics | None:
        """The statistics of all rows, after EM on any rows that the stream has buffered."""
        return self.fit.statistics if self.pending_stream is None else self._training_data.statistics

    @property
    def fit(self) -> Fit:
        """The finalized fit, computed from the pending stream on first access."""
        if self.finalized_fit is None:
            assert self.config is not None
            violations = self.stream.violations
            self.finalized_fit = fit_statistics(
                self.config, self._training_data, self.classes, violations, self.weight_sums
            )
        return self.finalized_fit

    @cached_property
    def idata(self) -> xr.DataTree:
        """The posterior for ArviZ."""
        return reports.to_arviz.build_posterior_tree(self.fit)

    @cached_property
    def projection(self) -> scoring.projection.Projection:
        """The map to the canonical variates."""
        return scoring.projection.Projection.from_fit(self.fit, self.fit.n_components)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the caches and any buffered rows. The model is fitted first, because the sampler may need those rows."""
        if (stream := self.pending_stream) is not None and stream.row_buffer is not None:
            with suppress(ValueError):  # the stream may still have only one class
                self.fit  # noqa: B018
            stream = replace(stream, statistics=self._training_data.statistics, row_buffer=None)
        return {field.name: getattr(self, field.name) for field in fields(self)} | {"pending_stream": stream}

"""Forward search over columns with closed-form scores. It only ranks columns; the user's model evaluates the subsets.

Adding column j to a set S adds log p(x_j | x_S, k) to each class's score. That is the density of x_j's residual from
the pooled regression on S, so one Gram-Schmidt step scores every candidate. The next column is the one with the lowest
log-loss. Wilks' lambda rewards further separation of classes that are already separated, so it is used only to
shortlist candidates.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bayesda.dataset.replicates import sum_by_id
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import CANCELLATION_TOLERANCE
from bayesda.tables.columns import Columns
from bayesda.utils.arrays import Array, log_softmax

_SHORTLIST_SIZE = 24
# This many rows suffice to rank the columns.
_MAX_ROWS = 4000
# Values are clipped at this many interquartile ranges from the median, and scored by a Student t with these degrees
# of freedom, so that an outlier does not mask an informative column.
_MAX_IQR_DISTANCE, _STUDENT_T_DF = 6.0, 10.0


@dataclass(frozen=True)
class ForwardSearch:
    """Standardized, imputed `rows`, their `columns`, and whether variances may differ between classes."""

    rows: Rows
    columns: Columns
    has_class_variances: bool

    @classmethod
    def from_rows(cls, rows: Rows, columns: Columns, *, has_class_variances: bool) -> ForwardSearch:
        """Standardize `rows` and impute missing values by the median. No labels are used, so all folds can share it."""
        values = rows.values.astype(float)
        sorted_values, observed_counts = np.sort(values, axis=0), (~np.isnan(values)).sum(axis=0)
        quartile_indices = (np.array([[0.25], [0.5], [0.75]]) * observed_counts).astype(int)
        lower, median, upper = np.nan_to_num(np.take_along_axis(sorted_values, quartile_indices, axis=0))
        centered = np.nan_to_num(values - median)
        scale = np.where(upper > lower, upper - lower, centered.std(axis=0))
        z = (centered / np.where(scale > 0, scale, np.inf)).clip(-_MAX_IQR_DISTANCE, _MAX_IQR_DISTANCE)
        return cls(Rows(z, rows.codes, rows.weights), columns, has_class_variances)

    def rank_columns(self, weights: Array, max_count: int) -> list[int]:
        """Return up to `max_count` input column indices, best first, using rows with `weights` (n,)."""
        row_indices = np.flatnonzero(weights > 0)
        if len(row_indices) > _MAX_ROWS:
            row_indices = row_indices[np.argsort(self.rows.codes[row_indices], kind="stable")][
                :: len(row_indices) // _MAX_ROWS + 1
            ]
        class_indices = np.unique(self.rows.codes[row_indices], return_inverse=True)[1]
        steps = _SearchState(
            Rows(self.rows.values[row_indices], class_indices, weights[row_indices]),
            self.columns,
            self.has_class_variances,
        )
        return [column for _, column in zip(range(max_count), steps, strict=False)]


class _SearchState:
    """The state of one search, which yields the selected columns when iterated.

    The class `means` (K, P) and within-class sums of squares `within_ss` (P,) are those of the residuals from the
    regression on the selected columns.
    """

    def __init__(self, rows: Rows, columns: Columns, has_class_variances: bool) -> None:
        self.rows, self.columns, self.has_class_variances = rows, columns, has_class_variances
        self.counts = np.bincount(rows.codes, rows.weights)
        self.means = sum_by_id(rows.codes, rows.weights[:, None] * rows.values) / self.counts[:, None]
        self.within = rows.values - self.means[rows.codes]
        class_ss = sum_by_id(rows.codes, rows.weights[:, None] * self.within**2)
        self.within_ss = class_ss.sum(axis=0)
        self.total_ss = self.within_ss + self._compute_between_ss()
        self.is_candidate = self.total_ss > CANCELLATION_TOLERANCE * self.counts.sum()
        self.df = max(self.counts.sum() - len(self.counts), 1)
        pooled = self._compute_pooled_variances(slice(None))
        log_ratios = np.log(self._shrink_variances(class_ss, pooled) / pooled)
        self.bartlett = -(self.counts @ log_ratios) * ~columns.is_indicator
        self.axes, self.loadings = np.zeros((len(rows), 0)), np.zeros((0, len(columns)))
        self.scores = np.tile(np.log(self.counts)[:, None], len(rows))

    def _compute_between_ss(self) -> Array:
        return self.counts @ (self.means - self.counts @ self.means / self.counts.sum()) ** 2

    def _compute_pooled_variances(self, indices: Array | slice) -> Array:
        floor = CANCELLATION_TOLERANCE * self.total_ss[indices] + np.finfo(float).tiny
        return np.maximum(self.within_ss[indices], floor) / self.df

    def _shrink_variances(self, class_ss: Array, pooled: Array) -> Array:
        """Return per-class variances (K, P), with `pooled` replacing the degree of freedom lost to the class mean."""
        return (class_ss + pooled) / np.maximum(self.counts, 1)[:, None]

    def _compute_residuals(self, indices: Array) -> Array:
        return self.within[:, indices] - self.axes @ self.loadings[:, indices]

    def _build_shortlist(self) -> Array:
        between = self._compute_between_ss()
        self.is_candidate &= self.within_ss + between > CANCELLATION_TOLERANCE * self.total_ss
        candidates = np.flatnonzero(self.is_candidate)
        criteria = [
            between / self._compute_pooled_variances(slice(None)),
            *([self.bartlett] if self.has_class_variances else []),
        ]
        return np.unique([candidates[np.argsort(-criterion[candidates])[:_SHORTLIST_SIZE]] for criterion in criteria])

    def _find_best_column(self, indices: Array) -> tuple[int, Array]:
        """Return the best of the coded columns `indices`, and the rows' scores (K, n) after adding it."""
        class_indices, weights, row_indices = self.rows.codes, self.rows.weights, np.arange(len(self.rows))
        residuals, means, pooled = (
            self._compute_residuals(indices),
            self.means[:, indices],
            self._compute_pooled_variances(indices),
        )
        deviations = residuals + means[class_indices] - means[:, None]
        # Exclude each row from the mean of its class.
        deviations[class_indices, row_indices] /= np.maximum(
            1 - np.minimum(weights, 1) / self.counts[class_indices], 0.5
        )[:, None]
        variances = np.broadcast_to(pooled, (1, *means.shape))
        if self.has_class_variances:
            class_variances = self._shrink_variances(sum_by_id(class_indices, weights[:, None] * residuals**2), pooled)
            variances = np.stack([variances[0], np.where(self.columns.is_indicator[indices], pooled, class_variances)])
        variances = variances[:, :, None]
        gains = -(np.log(variances) + (_STUDENT_T_DF + 1) * np.log1p(deviations**2 / (_STUDENT_T_DF * variances))) / 2
        scores = self.scores[..., None] + gains
        losses = -weights @ log_softmax(scores, axis=1)[:, class_indices, row_indices]
        losses[1:] += len(self.counts) - 1  # AIC penalty for the additional variances
        variance_model, best = np.unravel_index(losses.argmin(), losses.shape)
        return int(indices[best]), scores[variance_model, ..., best]

    def _add_column(self, j: int) -> None:
        """Regress every column on the residual of column `j`."""
        self.is_candidate[j] = False
        if self.within_ss[j] <= CANCELLATION_TOLERANCE * self.total_ss[j]:
            return
        axis = self._compute_residuals(np.array([j]))[:, 0] / np.sqrt(self.within_ss[j])
        loadings = (self.rows.weights * axis) @ self.within
        self.means = self.means - np.outer(self.means[:, j] / np.sqrt(self.within_ss[j]), loadings)
        self.within_ss = self.within_ss - loadings**2
        self.axes, self.loadings = np.c_[self.axes, axis], np.vstack([self.loadings, loadings])
        self.df = max(self.df - 1, 1)

    def __iter__(self) -> Iterator[int]:
        """Yield input column indices, best first. A categorical feature enters with all its indicator columns."""
        while len(indices := self._build_shortlist()):
            j, self.scores = self._find_best_column(indices)
            self._add_column(j)
            column = self.columns.input_indices[j]
            while len(indices := np.flatnonzero(self.is_candidate & (self.columns.input_indices == column))):
                j, scores = self._find_best_column(indices)
                if self.within_ss[j] > CANCELLATION_TOLERANCE * self.total_ss[j]:
                    self.scores = scores
                self._add_column(j)
            yield int(column)

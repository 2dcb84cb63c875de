"""The result of a test of one assumption."""

from dataclasses import dataclass, field

import numpy as np

from bayesda.utils.arrays import Array


@dataclass(frozen=True, kw_only=True)
class AssumptionTest:
    """A test of `column_count` columns, which is either joint or applied to each column.

    Attributes
    ----------
    statistic, p_value
        For a test of each column, those of the column `column_index`, with Bonferroni's correction.
    flagged_indices
        The columns whose violation is both large and significant, by decreasing evidence.
    class_values
        (K,): the quantity that was compared between the classes in the column `column_index`, with NaN for an untested
        class. None if the test compares no such quantity.
    """

    statistic: float
    p_value: float
    column_count: int
    flagged_indices: Array = field(default_factory=lambda: np.zeros(0, int))
    column_index: int | None = None
    class_values: Array | None = None

    @classmethod
    def from_columns(
        cls,
        column_indices: Array,
        statistics: Array,
        adjusted_p_values: Array,
        is_flagged: Array,
        class_values: Array | None = None,
    ) -> AssumptionTest:
        """Select the column with the most evidence, preferring flagged ones. Arrays have shape (m,) or (K, m)."""
        order = np.lexsort((-statistics, adjusted_p_values, ~is_flagged))
        return cls(
            statistic=float(statistics[order[0]]),
            p_value=min(float(adjusted_p_values[order[0]]), 1.0),
            column_count=len(column_indices),
            flagged_indices=column_indices[order[: is_flagged.sum()]],
            column_index=int(column_indices[order[0]]),
            class_values=None if class_values is None else class_values[:, order[0]],
        )

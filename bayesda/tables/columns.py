"""The input columns of a table, and the indicator columns that encode its categorical features.

A feature with two levels has one indicator column, for the second level. With more, it has one per level.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np

from bayesda.tables.cell_parsing import TYPE_MISMATCH_MESSAGE, InvalidColumnsError
from bayesda.tables.levels import Levels, sort_levels
from bayesda.utils.arrays import Array
from bayesda.utils.messages import format_names


@dataclass(frozen=True)
class Recoding:
    """An affine map between two codings of a table: new[j] = slope[j] old[source_indices[j]] + offset[j].

    All fields have shape (P,). Columns flagged in `is_unmeasured` were empty, and map to missing values.
    """

    source_indices: Array
    slope: Array
    offset: Array
    is_unmeasured: Array

    def apply(self, values: Array) -> Array:
        """Map `values` (n, old columns) to the new coding (n, P)."""
        return np.where(self.is_unmeasured, np.nan, values[:, self.source_indices] * self.slope + self.offset)


@dataclass(frozen=True)
class Columns:
    """A table's schema: its input column names, the sorted levels of each categorical feature, and its empty columns.

    Indices and lengths refer to the coded columns, whose `coded_names` have the form "color[red]". `has_names` is
    whether the user named the columns. `binary_values` has the values of the numeric columns with at most two distinct
    values so far. `text_names` lists the categorical features that no dtype declared. `level_orders` has all
    declared levels of each ordered categorical feature, in their order.
    """

    input_names: tuple[str, ...]
    has_names: bool
    levels: dict[str, Levels]
    empty_names: tuple[str, ...] = ()
    binary_values: dict[str, tuple[float, ...]] = field(default_factory=dict, compare=False)
    text_names: tuple[str, ...] = field(default=(), compare=False)
    level_orders: dict[str, Levels] = field(default_factory=dict, compare=False)

    @staticmethod
    @cache
    def from_count(count: int) -> Columns:
        """Return the columns of an unnamed array: x0, x1 and so on."""
        return Columns(tuple(f"x{j}" for j in range(count)), False, {})

    @cached_property
    def one_hot_levels(self) -> dict[str, Levels]:
        """The levels of each categorical feature that has one indicator column per level."""
        return {name: levels for name, levels in self.levels.items() if len(levels) > 2}

    @cached_property
    def coded_names(self) -> tuple[str, ...]:
        """The names of the coded columns."""
        if not self.one_hot_levels:
            return self.input_names
        coded = (
            [f"{name}[{level}]" for level in self.one_hot_levels.get(name, ())] or [name] for name in self.input_names
        )
        return tuple(name for names in coded for name in names)

    @cached_property
    def input_indices(self) -> Array:
        """The index (P,) of the input column of each coded column."""
        widths = [len(self.one_hot_levels.get(name, "x")) for name in self.input_names] if self.one_hot_levels else 1
        return np.repeat(np.arange(len(self.input_names)), widths)

    def find_first_coded_indices(self, coded_indices: Array) -> Array:
        """Return the position in `coded_indices` of each input column's first coded column."""
        return np.unique(self.input_indices[coded_indices], return_index=True)[1]

    def get_coded_mask(self, names: Collection[str]) -> Array:
        """Return the mask (P,) of the coded columns that belong to the input columns in `names`."""
        return np.isin(self.input_names, list(names))[self.input_indices] if names else np.zeros(len(self), bool)

    @cached_property
    def is_indicator(self) -> Array:
        """The mask (P,) of the indicator columns."""
        return self.get_coded_mask(self.levels)

    @cached_property
    def level_ranks(self) -> Array:
        """The rank (P,) of each indicator column's level, if its feature is ordered and one-hot encoded, or else 0."""
        ranks = np.zeros(len(self))
        for name, order in self.level_orders.items():
            if name in self.one_hot_levels and set(self.levels[name]) <= set(order):
                ranks[self.get_coded_mask([name])] = [order.index(level) for level in self.levels[name]]
        return ranks

    def find_dropped_names(self, coded_indices: Array) -> list[str]:
        """Return the names of the input columns that have no coded column in `coded_indices`."""
        return np.delete(np.array(self.input_names, object), self.input_indices[coded_indices]).tolist()

    def __len__(self) -> int:
        return len(self.coded_names)

    def validate_width(self, width: int, estimator_name: str) -> None:
        """Raise ValueError, with scikit-learn's message, unless `width` is the number of input columns."""
        if width != len(self.input_names):
            raise ValueError(
                f"X has {width} features, but {estimator_name} is expecting {len(self.input_names)} features as input."
            )

    def find_input_indices(self, expected: Columns) -> Array | None:
        """Return the index in this table of each `expected` input column, or None if no reordering is needed."""
        if self.input_names == expected.input_names:
            return None
        default_names = (
            [str(j) for j in range(len(expected.input_names))] if self.has_names and not expected.has_names else None
        )
        if default_names and set(self.input_names) == set(default_names):  # pandas' default column numbers, reordered
            return np.argsort(np.array(self.input_names, int))
        if not (self.has_names and expected.has_names):
            expected.validate_width(len(self.input_names), "bayesda")
            return None
        index_by_name = {name: j for j, name in enumerate(self.input_names)}
        if missing := [
            name for name in expected.input_names if name not in index_by_name and name not in expected.empty_names
        ]:
            raise ValueError(
                f"X lacks the columns {format_names(missing)}, which were in the training data. "
                f"It has {format_names(self.input_names)}. "
                "Rename its columns or, if those features were not measured, add them as columns of missing values."
            )
        return np.array([index_by_name.get(name, 0) for name in expected.input_names])  # an empty column is never read

    def take(self, order: Array) -> Columns:
        """Select and reorder the input columns by the indices in `order`."""
        input_names = tuple(self.input_names[j] for j in order)
        levels = {name: levels for name, levels in self.levels.items() if name in input_names}
        return Columns(input_names, True, levels, tuple(name for name in self.empty_names if name in input_names))

    def rename(self, names: Iterable[object] | None) -> Columns:
        """Return the same columns under other `names`. With None, they are matched by position from then on."""
        if names is None:
            return replace(self, has_names=False)
        input_names = tuple(map(str, names))
        if not len(input_names) == len(set(input_names)) == len(self.input_names):
            raise ValueError(
                f"feature_names_in_ needs {len(self.input_names)} distinct names; got {format_names(input_names)}."
            )
        new_names = dict(zip(self.input_names, input_names, strict=True))
        return Columns(
            input_names,
            has_names=True,
            levels={new_names[name]: levels for name, levels in self.levels.items()},
            empty_names=tuple(new_names[name] for name in self.empty_names),
            binary_values={new_names[name]: values for name, values in self.binary_values.items()},
            text_names=tuple(new_names[name] for name in self.text_names),
            level_orders={new_names[name]: order for name, order in self.level_orders.items()},
        )

    def _match_columns(self, other: Columns) -> list[tuple[str, int]]:
        """Return the name of each input column of `other`, with its index in this table."""
        order = self.find_input_indices(replace(other, empty_names=()))
        return list(
            zip(other.input_names, range(len(self.input_names)) if order is None else order.tolist(), strict=True)
        )

    def union(self, other: Columns) -> Columns:
        """Merge the levels of two batches of one table. A column stays empty only if it is empty in both."""
        if other == self and other.binary_values == self.binary_values:
            return self
        levels, empty_names, mismatched_names, binary_values = {}, [], [], {}
        for name, j in other._match_columns(self):
            sources = [(self, name), (other, other.input_names[j])]
            level_sets = [
                columns.levels.get(source_name)
                for columns, source_name in sources
                if source_name not in columns.empty_names
            ]
            values = [
                columns.binary_values.get(source_name)
                for columns, source_name in sources
                if source_name not in columns.empty_names
            ]
            if None not in values and len(distinct_values := {value for pair in values for value in pair or ()}) <= 2:
                binary_values[name] = tuple(sorted(distinct_values))
            if not level_sets:
                empty_names.append(name)
            elif None not in level_sets:
                is_text = any(source_name in columns.text_names for columns, source_name in sources)
                levels[name] = sort_levels(
                    name, {level for level_set in level_sets for level in level_set or ()}, strict=is_text
                )
            elif any(level_set is not None for level_set in level_sets):
                mismatched_names.append(name)
        if mismatched_names:
            raise InvalidColumnsError(dict.fromkeys(mismatched_names, TYPE_MISMATCH_MESSAGE))
        return Columns(
            self.input_names,
            self.has_names,
            levels,
            tuple(empty_names),
            binary_values,
            tuple({*self.text_names, *other.text_names} & {*levels}),
            dict(sorted([*self.level_orders.items(), *other.level_orders.items()], key=lambda item: len(item[1]))),
        )

    def get_recoding(self, new: Columns) -> Recoding:
        """Return the map from this coding to `new`, which is a `union` of these columns with others."""
        entries = []
        for name, j in self._match_columns(new):
            first_index, old_levels = (
                int(np.searchsorted(self.input_indices, j)),
                self.levels.get(self.input_names[j], ()),
            )
            is_unmeasured = self.input_names[j] in self.empty_names and name not in new.empty_names
            levels = new.levels.get(name)
            if levels is None:
                entries.append((first_index, 1, 0, is_unmeasured))
            else:
                coded_levels = levels if len(levels) > 2 else levels[1:] or (None,)
                entries += [
                    (*_get_indicator_recoding(level, old_levels, first_index), is_unmeasured) for level in coded_levels
                ]
        return Recoding(*map(np.array, zip(*entries, strict=True)))


def _get_indicator_recoding(level: str | None, levels: Levels, first_index: int) -> tuple[int, int, int]:
    """Return the source index, slope and offset of the indicator of `level`. `levels` are coded from `first_index`."""
    if level not in levels:
        return first_index, 0, 0
    if len(levels) > 2:
        return first_index + levels.index(level), 1, 0
    return (first_index, 1, 0) if levels.index(level) else (first_index, -1, 1)

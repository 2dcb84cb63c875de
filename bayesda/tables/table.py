"""Read features block by block, without a full copy, and report every invalid column by name."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import gen_batches

from bayesda.tables import cell_parsing
from bayesda.tables.cell_parsing import InvalidColumnsError
from bayesda.tables.columns import Columns
from bayesda.tables.containers import UnwrappedTable, unwrap_column, unwrap_table
from bayesda.tables.levels import (
    UNSEEN,
    Levels,
    encode_indicators,
    find_levels,
    get_level_indices,
    is_declared,
    validate_not_identifiers,
)
from bayesda.utils.arrays import Array
from bayesda.utils.constants import BLOCK_SIZE
from bayesda.utils.messages import DataWarning, format_names, warn

# A batch with more distinct levels or labels than this is tested for identifiers at once, before its scatter matrices
# could exhaust memory. With fewer, the test waits for the other batches, in which the values may recur.
MAX_UNTESTED_DISTINCT_VALUES = 1000


@dataclass(frozen=True)
class Table:
    """The user's unmodified rows, with the schema that encodes any block of them as numbers."""

    data: Array | pd.DataFrame
    columns: Columns
    index: pd.Index | None = None
    columns_with_unseen_levels: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.data)

    @property
    def row_labels(self) -> pd.Index:
        """The row index for labeled results."""
        return pd.RangeIndex(len(self), name="obs") if self.index is None else self.index.to_flat_index().rename("obs")

    @property
    def column_labels(self) -> list[Any]:
        """The user's original column labels, which need not be strings."""
        label_by_name = (
            {str(label): label for label in self.data.columns} if isinstance(self.data, pd.DataFrame) else {}
        )
        return [label_by_name.get(name, name) for name in self.columns.input_names]

    def read_block(self, rows: slice | Array = slice(None)) -> Array:
        """Return the coded `rows`, possibly as a view of the input. Missing values are NaN; empty columns are 0."""
        columns = self.columns
        if isinstance(self.data, np.ndarray):
            return (
                np.where(columns.get_coded_mask(columns.empty_names), 0, self.data[rows])
                if columns.empty_names
                else self.data[rows]
            )
        frame = self.data.iloc[rows]
        if not (columns.levels or columns.empty_names):
            return frame.to_numpy(float, na_value=np.nan)
        values = np.zeros((len(frame), len(columns)))
        is_numeric = ~columns.is_indicator & ~columns.get_coded_mask(columns.empty_names)
        values[:, is_numeric] = frame.iloc[:, columns.input_indices[is_numeric]].to_numpy(float, na_value=np.nan)
        for j in np.unique(columns.input_indices[columns.is_indicator]).tolist():
            coded_slice = slice(*np.searchsorted(columns.input_indices, [j, j + 1]))
            values[:, coded_slice] = encode_indicators(frame.iloc[:, j], columns.levels[columns.input_names[j]])
        return values

    def find_unseen_levels(self, rows: slice) -> Array:
        """Return the mask of the coded cells in `rows` whose level did not occur in the training data."""
        frame = pd.DataFrame(self.data, copy=False).iloc[rows]
        is_unseen = np.zeros(frame.shape, bool)
        for name in self.columns_with_unseen_levels:
            j = self.columns.input_names.index(name)
            is_unseen[:, j] = get_level_indices(frame.iloc[:, j], self.columns.levels[name]) == UNSEEN
        return is_unseen[:, self.columns.input_indices]

    def read_finite_block(self, rows: slice | Array = slice(None)) -> Array:
        """Return `read_block(rows)`, or raise InvalidColumnsError if it has infinite values."""
        values = self.read_block(rows)
        if cell_parsing.find_infinite_columns(values, self.columns.coded_names):
            raise InvalidColumnsError(self.find_infinite_columns())
        return values

    def iterate_blocks(self) -> Iterator[slice]:
        """Yield row slices of at most `BLOCK_SIZE` cells, or of one row."""
        return gen_batches(len(self), max(BLOCK_SIZE // len(self.columns), 1))

    def find_infinite_columns(self) -> dict[str, str]:
        """Return an error message, by name, for each column with infinite values anywhere in the table."""
        problems: dict[str, str] = {}
        for rows in self.iterate_blocks():
            problems |= cell_parsing.find_infinite_columns(self.read_block(rows), self.columns.coded_names)
        return problems


def read_table(X: Any, fitted_columns: Columns | None = None, categories: Collection[str] | None = None) -> Table:
    """Wrap `X` in a Table. With `fitted_columns`, select those columns by name and use their coding.

    For a batch of a longer table, `categories` names the columns that earlier batches showed to be categorical.
    """
    source = unwrap_table(
        X, fitted_columns.input_names if fitted_columns is not None and fitted_columns.has_names else None
    )
    data, columns = (
        (source.data, _read_column_names(source))
        if fitted_columns is None
        else (_select_fitted_columns(source, fitted_columns), fitted_columns)
    )
    if isinstance(data, np.ndarray) and not (columns.levels or categories):
        table = Table(data, columns, source.index)
    else:
        table = _read_entries(
            pd.DataFrame(data),
            columns,
            source.index,
            (categories or ()) if fitted_columns is None else None,
            is_full_table=categories is None,
        )
    return _record_empty_columns(table) if fitted_columns is None else table


def _read_column_names(source: UnwrappedTable) -> Columns:
    if isinstance(source.data, np.ndarray) or not source.has_names:
        return Columns.from_count(source.data.shape[1])
    labels = source.data.columns
    names = tuple(map(str, labels.tolist()))
    if len(set(names)) < len(names):
        raise ValueError(
            f"X has duplicate column names: {format_names(labels[pd.Index(names).duplicated()])}. "
            "Give each column a unique name."
        )
    return Columns(names, True, {})


def _select_fitted_columns(source: UnwrappedTable, fitted_columns: Columns) -> Array | pd.DataFrame:
    """Select the training columns from `source`, in training order."""
    data, columns = source.data, _read_column_names(source)
    if not isinstance(data, np.ndarray) and source.index is not None and not source.has_names:
        default_names = tuple(map(str, data.columns.tolist()))
        if set(fitted_columns.input_names) <= set(default_names):  # the default integer labels match the training names
            columns = Columns(default_names, True, {})
    order = columns.find_input_indices(fitted_columns)
    if fitted_columns.has_names and not columns.has_names:
        warn(
            "X does not have valid feature names, "
            "so its columns are assumed to be in the same order as in the training data.",
            UserWarning,
        )
    if order is None:
        return data
    assert isinstance(data, pd.DataFrame)
    return data.iloc[:, order]


def _read_entries(
    frame: pd.DataFrame,
    columns: Columns,
    index: pd.Index | None,
    categories: Collection[str] | None,
    *,
    is_full_table: bool,
) -> Table:
    """Find categorical levels, and parse numbers stored as text. Raise one error for all invalid columns.

    `categories` is None after fitting, when `columns` is fixed. `is_full_table` is False for a batch.
    """
    numeric_kinds = "biuf" if categories is None else "iuf"  # in fitting, booleans are categorical
    categorical_names = {*columns.levels, *(categories or ())}
    if not categorical_names and all(dtype.kind in numeric_kinds for dtype in frame.dtypes.tolist()):
        return Table(frame, columns, index)
    frame = frame.copy(deep=False)
    levels = dict(columns.levels)
    problems: dict[str, str] = {}
    names_with_unseen_levels: list[str] = []
    text_names: list[str] = []
    level_orders: dict[str, Levels] = {}
    for j, (name, dtype) in enumerate(zip(columns.input_names, frame.dtypes.tolist(), strict=True)):
        if name in columns.empty_names or (dtype.kind in numeric_kinds and name not in categorical_names):
            continue
        column = frame.iloc[:, j]
        if not isinstance(dtype, pd.CategoricalDtype):
            frame.isetitem(j, column := unwrap_column(column))
        try:
            if name in levels:
                if name in columns.text_names and isinstance(column.dtype, pd.CategoricalDtype):
                    frame.isetitem(j, column := column.astype(object))  # match its spellings as in fitting
                names_with_unseen_levels += [name] if _warn_of_unseen_levels(column, name, levels[name]) else []
            elif cell_parsing.is_empty(column):
                frame.isetitem(j, np.full(len(frame), np.nan))
            elif (
                categories is not None
                and (column_levels := find_levels(column, name, is_categorical=name in categorical_names)) is not None
            ):
                levels[name] = column_levels
                if isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered:
                    level_orders[name] = tuple(map(str, column.dtype.categories))
                if not is_declared(column):
                    text_names.append(name)
                    if is_full_table or len(column_levels) > MAX_UNTESTED_DISTINCT_VALUES:
                        validate_not_identifiers(
                            name, column_levels, np.bincount(get_level_indices(column, column_levels).clip(-1) + 1)[1:]
                        )
            elif cell_parsing.is_text(column, name):
                frame.isetitem(j, _parse_numbers(column, name))
        except InvalidColumnsError as error:
            problems |= error.problems
            frame.isetitem(j, np.zeros(len(frame)))
    if categories is not None:
        columns = replace(columns, levels=levels, text_names=tuple(text_names), level_orders=level_orders)
    table = Table(frame, columns, index, tuple(names_with_unseen_levels))
    if problems:
        raise InvalidColumnsError(problems | table.find_infinite_columns())
    return table


def _warn_of_unseen_levels(column: pd.Series, name: str, levels: Levels) -> bool:
    """Warn if the column has entries outside `levels`, and return whether it has any."""
    distinct = column.drop_duplicates()
    if unseen := distinct[get_level_indices(distinct, levels) == UNSEEN].tolist():
        warn(
            f"Column {name!r} has the level {format_names(unseen)}, which did not occur in the training data, so the "
            f"column is ignored in those rows. The training levels are {format_names(levels)}.",
            DataWarning,
        )
    return bool(unseen)


def _parse_numbers(column: pd.Series, name: str) -> Array:
    if invalid_entries := cell_parsing.find_non_numeric_entries(column):
        mismatch_message = (
            f"contains text ({format_names(invalid_entries, 4)}), but was numeric in the training data. "
            "Correct those entries."
        )
        raise InvalidColumnsError({name: cell_parsing.describe_non_numeric_entries(column) or mismatch_message})
    return cell_parsing.parse_numbers(column).to_numpy(float, na_value=np.nan)


def _record_empty_columns(table: Table) -> Table:
    """Record the columns whose values are all missing. Only those with a missing first value are scanned."""
    empty_indices = np.flatnonzero(np.isnan(table.read_block(slice(1))[0]))
    if not len(empty_indices):
        return table
    for rows in table.iterate_blocks():
        empty_indices = empty_indices[np.isnan(table.read_block(rows)[:, empty_indices]).all(axis=0)]
        if not len(empty_indices):
            break
    return replace(
        table, columns=replace(table.columns, empty_names=tuple(table.columns.coded_names[j] for j in empty_indices))
    )

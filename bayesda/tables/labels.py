"""Read class labels, row weights and groups."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from sklearn.utils import _safe_indexing, check_array, column_or_1d

from bayesda.tables.classes import find_class_indices
from bayesda.tables.containers import get_row_index
from bayesda.tables.pairing import read_paired_column, squeeze_single_column
from bayesda.tables.table import MAX_UNTESTED_DISTINCT_VALUES, Table
from bayesda.utils.arrays import Array
from bayesda.utils.constants import MIN_TESTED_ROWS
from bayesda.utils.messages import DataWarning, format_names, warn

type Labels = Array | pd.Series

# Labels are rejected as identifiers if more than this fraction of them occur once. The limit is lower for numeric
# labels, which may be measurements. A toy table may have one class per row, so a small class count always passes.
_MAX_UNIQUE_FRACTION, _MAX_NUMERIC_UNIQUE_FRACTION = 0.75, 1 / 3


def read_labels(y: Any, table: Table) -> Labels:
    """Return one label per row, without a copy where possible."""
    if y is None:
        raise ValueError("This requires y to be passed, but the target y is None.")
    y = read_paired_column(y, table.index, "y")
    if (
        isinstance(y, list | tuple)
        and pd.api.types.infer_dtype(y, skipna=False).startswith("mixed")
        and np.ndim(y) == 1
    ):
        y = np.array(y, object)  # NumPy would convert a NaN among strings to the class "nan"
    labels = y if isinstance(y, pd.Series) else column_or_1d(np.asarray(y), warn=True)
    _validate_row_count(labels, len(table), "y")
    return labels


def get_declared_order(y: Any) -> list[Any] | None:
    """Return the levels of an ordered categorical `y` in declared order, or None for any other `y`."""
    y = squeeze_single_column(y)
    if isinstance(y, np.ndarray):
        return None
    if isinstance(dtype := getattr(y, "dtype", None), pd.CategoricalDtype):
        return dtype.categories.tolist() if dtype.ordered else None
    if isinstance(dtype, pd.ArrowDtype):
        y = y.array.__arrow_array__()
    if hasattr(y, "dictionary_decode"):  # an Arrow array that is not chunked, which narwhals does not accept
        return y.dictionary.to_pylist() if y.type.ordered else None
    column = nw.from_native(y, series_only=True, pass_through=True)
    if not isinstance(column, nw.Series) or not nw.is_ordered_categorical(column):
        return None
    if isinstance(column.dtype, nw.Enum):
        return list(column.dtype.categories)
    return column.to_arrow().dictionary.to_pylist()


def read_weights(sample_weight: Any, table: Table) -> Array | None:
    """Return the validated, unscaled weight of each row, or None if `sample_weight` is None."""
    if sample_weight is None:
        return None
    if np.isscalar(sample_weight):
        sample_weight = np.full(len(table), sample_weight)
    sample_weight = read_paired_column(sample_weight, table.index, "sample_weight")
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.ndim != 1 or weights.min() < 0:
        raise ValueError(
            f"sample_weight must have one non-negative number per row; got shape {weights.shape} "
            f"and a minimum of {weights.min():g}."
        )
    _validate_row_count(weights, len(table), "sample_weight")
    return weights


def read_groups(groups: Any, table: Table) -> Array | None:
    """Return each row's group ID, numbered in order of first appearance, or None if `groups` is None."""
    return None if groups is None else _factorize_groups(groups, table)[0]


def read_group_names(groups: Any, table: Table) -> tuple[Array, pd.Index]:
    """Return each row's group ID as `read_groups` does, and the name of each group. A row is a group by default."""
    if groups is None:
        return np.arange(len(table)), pd.RangeIndex(len(table)) if table.index is None else table.index
    ids, distinct = _factorize_groups(groups, table)
    return ids, pd.Index(distinct, name=getattr(groups, "name", None) or "group", tupleize_cols=False)


def _factorize_groups(groups: Any, table: Table) -> tuple[Array, Array | pd.Index]:
    groups = read_paired_column(groups, table.index, "groups")
    if np.ndim(groups) != 1:
        raise ValueError(
            f"groups must have one value per row; got {np.ndim(groups)} dimensions. Pass the column itself, as in "
            "groups=data['subject'], and leave that column out of X."
        )
    group_labels = groups if isinstance(groups, pd.Series) else pd.Series(groups).to_numpy()
    _validate_row_count(group_labels, len(table), "groups")
    ids, distinct = pd.factorize(group_labels)
    if ids.min() < 0 or (distinct.dtype.kind not in "biuf" and any(not str(name).strip() for name in distinct)):
        raise ValueError("groups has missing values. Give each of those rows a separate group, or drop the rows.")
    return ids, distinct


def find_unlabeled_rows(labels: Any) -> Array:
    """Return a mask (n,) of the in-memory `labels` that are missing or blank."""
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "biuf":
        return np.isnan(labels).ravel()
    codes, distinct = pd.factorize(labels if isinstance(labels, pd.Series) else np.asarray(labels, object).ravel())
    return np.array([*(isinstance(label, str) and not label.strip() for label in distinct), True])[codes]


def report_unlabeled_rows(unlabeled_count: int, row_count: int) -> str:
    """Warn that rows without a label are skipped, and return the message. Raise ValueError if no row has one."""
    if unlabeled_count == row_count:
        raise ValueError(f"All {row_count:,} labels in y are missing or blank, so there are no rows to score.")
    message = f"Skipped {unlabeled_count:,} of the {row_count:,} rows, because the label in y is missing or blank."
    warn(message, DataWarning)
    return message


def drop_unlabeled_rows(X: Any, y: Any, sample_weight: Any, groups: Any) -> tuple[tuple[Any, Any, Any, Any], list[str]]:
    """Return the four arguments without the rows that have no label, and the message of the warning if any has none."""
    row_index = get_row_index(X)
    labels = read_paired_column(y, row_index, "y")
    if y is None or np.shape(labels)[1:] not in ((), (1,)) or not (is_unlabeled := find_unlabeled_rows(labels)).any():
        return (X, y, sample_weight, groups), []
    row_count, row_indices = X.shape[0] if hasattr(X, "shape") else len(X), np.flatnonzero(~is_unlabeled)

    def select_rows(values: Any, name: str) -> Any:
        if values is None or np.isscalar(values):
            return values
        values = read_paired_column(values, row_index, name)
        _validate_row_count(values := np.asarray(values, object).ravel(), row_count, name)
        # Inferring the dtype again restores the integers and booleans that the missing values turned into objects.
        return pd.Series(values[row_indices]).infer_objects().to_numpy()

    labels, weights = select_rows(labels, "y"), select_rows(sample_weight, "sample_weight")
    groups = select_rows(groups, "groups")
    message = report_unlabeled_rows(int(is_unlabeled.sum()), row_count)
    if (order := get_declared_order(y)) is not None:
        labels = pd.Categorical(labels, order, ordered=True)
    return (_safe_indexing(X, row_indices), labels, weights, groups), [message]


def _validate_row_count(values: Labels, row_count: int, name: str) -> None:
    if len(values) != row_count:
        raise ValueError(f"X and {name} have inconsistent numbers of samples: {row_count} and {len(values)}.")


def format_label_name(y: Any) -> str:
    """Return the name of `y` for use in messages."""
    return "y" if getattr(y, "name", None) is None or not hasattr(y, "index") else f"y ({y.name!r})"


def validate_labels_repeat(classes: Array, counts: Array, label_name: str, *, is_full_table: bool = True) -> None:
    """Raise ValueError if too many labels occur only once. A batch may have more of them than a full table."""
    max_unique_fraction = (
        _MAX_NUMERIC_UNIQUE_FRACTION if is_full_table and classes.dtype.kind in "iuf" else _MAX_UNIQUE_FRACTION
    )
    if len(classes) > MIN_TESTED_ROWS and (counts == 1).mean() > max_unique_fraction:
        raise ValueError(
            f"{label_name} has {len(classes)} different labels, and {(counts == 1).sum()} of them occur only once, "
            "so it looks like an identifier or a continuous measurement. "
            "Pass the column that contains the class, or merge the rarest classes."
        )


def factorize_labels(labels: Labels, rows: slice | Array = slice(None)) -> tuple[Array, Array]:
    """Return the sorted classes of the selected `rows`, and each row's class index."""
    label_name = format_label_name(labels)
    codes, distinct = pd.factorize(labels.iloc[rows] if isinstance(labels, pd.Series) else labels[rows])
    classes = np.asarray(distinct)
    if codes.min() < 0 or any(isinstance(label, str) and not label.strip() for label in classes.tolist()):
        raise ValueError(f"{label_name} has missing labels (NaN, None or blank). Drop those rows from X and y.")
    if classes.dtype == object and pd.api.types.infer_dtype(classes) != "string":
        if pd.api.types.infer_dtype(classes) not in ("integer", "floating", "mixed-integer-float", "boolean"):
            raise ValueError(
                f"Unknown label type: {label_name} contains {format_names(classes)}. "
                "The labels must be only text or only numbers. Convert them with y.astype(str)."
            )
        classes = np.array(classes.tolist())
    if classes.dtype.kind in "fc" and not (np.isfinite(classes) & (classes == classes.real.round())).all():
        raise ValueError(
            f"Unknown label type: {label_name} is continuous ({format_names(classes, 3)}), not a set of classes. "
            "Divide it into classes, pass the labels as text, or use a regression model."
        )
    if len(classes) > MAX_UNTESTED_DISTINCT_VALUES:
        validate_labels_repeat(classes, np.bincount(codes), label_name, is_full_table=False)
    order = np.argsort(classes)
    return classes[order], np.argsort(order)[codes]


def encode_labels(
    labels: Labels, classes: Array, rows: slice | Array = slice(None), all_labels: Array | None = None
) -> Array:
    """Return each row's index in the `classes` of a fit. For `all_labels`, see `find_class_indices`."""
    values = labels.iloc[rows] if isinstance(labels, pd.Series) else labels[rows]
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    return find_class_indices(np.asarray(distinct), classes, "y", all_labels)[codes]

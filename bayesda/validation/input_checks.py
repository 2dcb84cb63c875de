"""Errors and warnings for training data that would produce a misleading fit."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from bayesda.dataset.outliers import OutlierCell
from bayesda.statistics.feature_space import FeatureSpace
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import Statistics
from bayesda.tables.cell_parsing import InvalidColumnsError, describe_formatted_values, normalize_text
from bayesda.tables.classes import Classes
from bayesda.tables.columns import Columns
from bayesda.tables.labels import validate_labels_repeat
from bayesda.tables.levels import validate_not_identifiers
from bayesda.utils.arrays import Array
from bayesda.utils.constants import MAX_DISPLAYED_ITEMS, SMALL_SAMPLE_ROW_COUNT
from bayesda.utils.messages import DataWarning, format_names, name_items, warn

_UNKNOWN_CLASS_LABELS = {"?", "??", "???", "-", "--", ".", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null"}
_UNKNOWN_CLASS_LABELS |= {"unk", "unknown", "missing", "unlabelled", "unlabeled"}


def validate_groups(rows: Rows) -> None:
    """Raise ValueError if each class consists of a single group."""
    has_weight = rows.weights > 0
    if (
        1
        < np.count_nonzero(np.bincount(rows.codes[has_weight]))
        == np.count_nonzero(np.bincount(rows.group_class_ids[has_weight]))
    ):
        raise ValueError(
            "Each class consists of a single group, so differences between classes cannot be distinguished from "
            "differences between groups. The groups argument should identify the subject or batch of each row, and "
            "each class should contain at least two groups."
        )


def validate_classes(statistics: Statistics, classes: Classes) -> None:
    """Raise ValueError if the labels and weights cannot define a classifier, and warn of suspicious labels."""
    target_name = classes.name
    labels = statistics.labels
    counts = statistics.counts
    if not counts.sum():
        raise ValueError("There are no rows to fit: either X is empty, or every sample_weight is zero.")
    if len(classes.labels) < 2:
        raise ValueError(f"{target_name} has only 1 class ({format_names(labels)}), but at least two are required.")
    validate_labels_repeat(labels, counts, target_name)
    _validate_label_spellings(labels.tolist(), target_name)
    if unknown_labels := _find_unknown_class_labels(labels.tolist()):
        warn(
            f"{target_name} has the {name_items('label', unknown_labels)}, which looks like a code for an unknown "
            "class but is fitted as a separate class. If those rows are unlabeled, remove them before fitting.",
            DataWarning,
        )


def validate_text_columns(statistics: Statistics) -> None:
    """Raise for identifiers, dates or formatted numbers that no single batch was large enough to detect."""
    columns, observed = statistics.columns, statistics.observed
    for name in columns.one_hot_levels.keys() & columns.text_names:
        if problem := describe_formatted_values(columns.levels[name]):
            raise InvalidColumnsError({name: problem})
        counts = (observed.counts * observed.means).sum(axis=0)[columns.get_coded_mask([name])]
        validate_not_identifiers(name, columns.levels[name], counts)


def _validate_label_spellings(labels: list[Any], target_name: str) -> None:
    spellings = defaultdict(list)
    for label in labels:
        spellings[normalize_text(label).casefold()].append(label)
    for variants in spellings.values():
        if len({str(label).strip() for label in variants}) < len(variants):
            raise ValueError(
                f"{target_name} has labels that differ only in spaces: {format_names(variants)}. "
                "Remove the leading and trailing spaces, for example with .str.strip()."
            )
        if len({normalize_text(label) for label in variants}) < len(variants):
            warn(
                f"{target_name} has labels that look the same but are separate classes: "
                f"{', '.join(map(ascii, variants))}. If they are one class, give them the same spelling, for "
                "example with .str.normalize('NFKC').",
                DataWarning,
            )
        elif len(variants) > 1:  # only a warning, since case can matter: the genotypes AA, Aa and aa
            warn(
                f"{target_name} has labels that differ only in case but are fitted as separate classes: "
                f"{format_names(variants)}. If they are one class, convert them to one case, for example with "
                ".str.lower().",
                DataWarning,
            )


def _find_unknown_class_labels(labels: list[Any]) -> list[Any]:
    """Return the labels that denote an unknown class: text such as "?" or "n/a", and sentinels such as -999."""
    normalized = {label: normalize_text(label).casefold().removesuffix(".0") for label in labels}
    unknown_labels = _UNKNOWN_CLASS_LABELS - {"-"} if "+" in normalized.values() else _UNKNOWN_CLASS_LABELS
    integer_labels = {label: int(text) for label, text in normalized.items() if re.fullmatch(r"-?[0-9]+", text)}

    def is_sentinel(label: Any) -> bool:
        other_values = [number for other, number in integer_labels.items() if other != label]
        if integer_labels.get(label) == -1:  # scikit-learn's code for unlabeled rows, but -1 and 1 are an ordinary pair
            return len(other_values) > 1 and min(other_values) >= 0
        is_all_nines = re.fullmatch(r"-9+|99+", normalized[label]) is not None
        return is_all_nines and all(3 * abs(number) < abs(integer_labels[label]) for number in other_values)

    return [label for label in labels if normalized[label] in unknown_labels or is_sentinel(label)]


def warn_of_outliers(cells: list[OutlierCell], columns: Columns, consequence: str) -> None:
    """Warn of outliers, naming the value, column and row of the first `MAX_DISPLAYED_ITEMS`."""
    if not cells:
        return
    descriptions = [
        f"{cell.value:.10g} in column {columns.coded_names[cell.column]!r}, row {format_names([cell.row])}"
        for cell in cells[:MAX_DISPLAYED_ITEMS]
    ]
    suffix = f"; and {len(cells) - len(descriptions)} more" if len(cells) > len(descriptions) else ""
    warn(
        f"Some values lie so far from the rest of their column that they look like errors: "
        f"{'; '.join(descriptions)}{suffix}. {consequence}",
        DataWarning,
    )


def warn_of_identifier_columns(head: Array, columns: Columns, n_rows: float) -> None:
    """Warn of integer columns that are strictly monotonic, or that have no repeats although repeats are expected."""
    n, p = head.shape
    if n < SMALL_SAMPLE_ROW_COUNT:
        return
    candidates = np.flatnonzero((head[:SMALL_SAMPLE_ROW_COUNT] % 1 == 0).all(axis=0))
    values = head[:, candidates].astype(float)
    steps = np.diff(values, axis=0)
    is_monotonic = (steps > 0).all(axis=0) | (steps < 0).all(axis=0)
    sorted_values = np.sort(values, axis=0)
    is_unique = np.diff(sorted_values, axis=0).all(axis=0)
    # Shuffled or subsampled row numbers lack the repeats that a measurement would have. Among `span` equally likely
    # values, the probability of no repeats is exp(-expected_repeats). A column is flagged below 1 / (1,000 p).
    span = sorted_values[-1] - sorted_values[0] + 1
    expected_repeats = n * (n - 1) / (2 * span)
    should_repeat = (span == n) | (expected_repeats > 7 + np.log(p)) | ((span <= n_rows) & (n >= 1000))
    is_identifier = (values % 1 == 0).all(axis=0) & (is_monotonic | (is_unique & should_repeat))
    if is_identifier.any():
        names = [columns.coded_names[j] for j in candidates[is_identifier]]
        warn(
            f"The {name_items('column', names, 'looks', 'look')} like a row number or an identifier. If the rows were "
            "ever sorted by class, such a column reveals the label, and the estimated error rate will be too low. "
            "Remove it from X unless it is a measurement.",
            DataWarning,
        )


def warn_of_degenerate_columns(statistics: Statistics, space: FeatureSpace) -> None:
    """Warn of the columns that were dropped, and of those that are constant within a class."""
    names = statistics.columns.coded_names
    if dropped := statistics.columns.find_dropped_names(space.column_indices):
        warn(
            f"The {name_items('column', dropped, 'was', 'were')} dropped. A column is dropped if it is empty, "
            "constant, observed in too few rows, or equal to a linear combination of other columns to about seven "
            "digits. If a smaller difference between columns matters, as between two timestamps, add that difference "
            "to X as a column. If the missing values of a column are informative, impute them. The attribute "
            "dropped_features_ lists the dropped columns.",
            DataWarning,
        )
    # Two rows are often equal by chance.
    is_constant = ~statistics.find_varying_columns()[:, space.column_indices] & (
        statistics.observed.counts[:, space.column_indices] >= 3
    )
    is_constant &= ~statistics.columns.is_indicator[space.column_indices]
    if is_constant.any():
        constant_names = [names[j] for j in space.column_indices[is_constant.any(0)]]
        warn(
            f"The {name_items('column', constant_names, 'is', 'are')} constant within a class "
            f"({format_names(statistics.labels[is_constant.any(1)])}). Check that the values were not derived from "
            "the class label, which would make the estimated error rate too low.",
            DataWarning,
        )

"""Find the levels of a text, categorical or boolean column, and match new entries to them."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pandas as pd

from bayesda.tables import cell_parsing
from bayesda.tables.cell_parsing import InvalidColumnsError, normalize_text
from bayesda.utils.arrays import Array
from bayesda.utils.constants import SMALL_SAMPLE_ROW_COUNT
from bayesda.utils.messages import format_names

type Levels = tuple[str, ...]

# A text column is not categorical if this fraction of its entries occur once.
_IDENTIFIER_FRACTION = 0.9
MISSING, UNSEEN = -1, -2


def find_levels(column: pd.Series, name: str, *, is_categorical: bool = False) -> Levels | None:
    """Return the sorted levels of a column, or None if it holds numbers stored as text or objects.

    `is_categorical` means that an earlier batch showed the column to be categorical, whatever its entries here.
    """
    has_categorical_dtype = is_declared(column)
    if not (has_categorical_dtype or is_categorical or cell_parsing.is_text(column, name)):
        return None
    if not (has_categorical_dtype or is_categorical or cell_parsing.find_non_numeric_entries(column)):
        return None
    values = [value for value in column.dropna().unique() if normalize_text(value)]
    levels = set(map(str, values)) if has_categorical_dtype else set(map(normalize_text, values))
    if has_categorical_dtype and len(levels) < len(values):
        raise InvalidColumnsError(
            {name: f"has levels that differ only in type ({format_names(values)}). Convert them to one type."}
        )
    if not (has_categorical_dtype or is_categorical) and (
        problem := cell_parsing.describe_non_categorical_text(column, levels)
    ):
        raise InvalidColumnsError({name: problem})
    return sort_levels(name, levels, strict=not has_categorical_dtype)


def is_declared(column: pd.Series) -> bool:
    """Return whether the column's type is categorical or boolean."""
    return isinstance(column.dtype, pd.CategoricalDtype) or pd.api.types.infer_dtype(column) == "boolean"


def validate_not_identifiers(name: str, levels: Levels, counts: Array) -> None:
    """Raise InvalidColumnsError if nearly every entry of a text column is unique. `counts` are per level."""
    if len(levels) >= SMALL_SAMPLE_ROW_COUNT and np.isclose(counts, 1).sum() >= _IDENTIFIER_FRACTION * counts.sum():
        problem = (
            f"looks like identifiers or free text, because almost every value is unique ({format_names(levels, 3)}). "
            "Drop it or, if the values are categories, give it a categorical dtype."
        )
        raise InvalidColumnsError({name: problem})


def sort_levels(name: str, level_set: set[str], *, strict: bool) -> Levels:
    """Sort the levels. If `strict`, reject any that differ only in case: they may be typos, or distinct genotypes."""
    spellings = defaultdict(list)
    for level in sorted(level_set):
        spellings[level.casefold()].append(level)
    if strict and (case_variants := [level for levels in spellings.values() if len(levels) > 1 for level in levels]):
        advice = "Use one spelling or, if they are different levels, give the column a categorical dtype."
        raise InvalidColumnsError({name: f"spells one level in two ways ({format_names(case_variants)}). {advice}"})
    is_numeric = all(cell_parsing.DECIMAL_NUMBER_PATTERN.fullmatch(level) for level in level_set)
    return tuple(sorted(sorted(level_set), key=float if is_numeric else None))


def _make_match_key(entry: object) -> str | float:
    """Return a key that ignores the entry's case, spacing and type, so that 1, "1.0" and True are equal."""
    text = normalize_text(entry).casefold()
    with suppress(ValueError):
        return float({"false": "0", "true": "1"}.get(text, text))
    return text


def _match_levels(distinct: list[object], levels: Levels, declared_levels: Iterable[object]) -> Array:
    """Return each entry's index in `levels`, or `MISSING` for a blank, or `UNSEEN`.

    An entry may match a level in another spelling, unless that level is among the entries' `declared_levels`: a dtype
    that declares both spellings makes them different levels.
    """
    exact_indices = {level: i for i, level in enumerate(levels)}
    level_indices = np.array([exact_indices.get(str(entry), UNSEEN) for entry in distinct], int)
    if (level_indices == UNSEEN).any():
        normalized_indices: dict[str | float, int] = {"": MISSING}
        for i, key in enumerate(map(_make_match_key, levels)):
            normalized_indices[key] = (
                UNSEEN if key in normalized_indices else i
            )  # such as "AA" for the levels "Aa" and "aa"
        declared_indices = {exact_indices.get(str(level)) for level in declared_levels}
        for i in np.flatnonzero(level_indices == UNSEEN).tolist():
            level_index = exact_indices.get(
                normalize_text(distinct[i]), normalized_indices.get(_make_match_key(distinct[i]), UNSEEN)
            )
            level_indices[i] = UNSEEN if level_index in declared_indices else level_index
    return level_indices


def get_level_indices(column: pd.Series, levels: Levels) -> Array:
    """Return each row's index in `levels`, or `MISSING`, or `UNSEEN`."""
    codes, distinct = pd.factorize(column)
    declared_levels = getattr(column.dtype, "categories", ())
    return np.r_[_match_levels(list(distinct), levels, declared_levels), MISSING][codes]  # a null has code -1


def encode_indicators(column: pd.Series, levels: Levels) -> Array:
    """Return a feature's indicator columns (n, 1 or level count), with NaN for a missing or unseen level."""
    level_indices = get_level_indices(column, levels)[:, None]
    return np.where(
        level_indices < 0, np.nan, level_indices == np.arange(len(levels)) if len(levels) > 2 else level_indices
    )

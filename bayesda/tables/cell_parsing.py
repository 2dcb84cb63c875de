"""Classify a column by its entries as numeric, text, empty or invalid, and describe why it is invalid."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from itertools import filterfalse

import numpy as np
import pandas as pd

from bayesda.utils.arrays import Array, compute_sum_of_squares
from bayesda.utils.messages import format_names

# The sum of squares of larger values would overflow.
MAX_MAGNITUDE = 1e140
_INFINITE_MESSAGE = f"has infinite values (inf, or beyond {MAX_MAGNITUDE:g}). Drop those rows, or correct the values."
TYPE_MISMATCH_MESSAGE = "contains text in one batch of rows and numbers in another. Give it the same type in both."

_DATES_AND_RANGES = {"datetime64", "datetime", "date", "timedelta64", "timedelta", "time", "period", "interval"}
DECIMAL_NUMBER_PATTERN = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"\s*[-+]?(\d+|\d{1,3}([. ]\d{3})+),\d+([eE][-+]?\d+)?\s*")
_THOUSANDS_COMMA = re.compile(r"\s*[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?\s*")
_CENSORED = re.compile(
    r".*[<>≤≥].*|(?:below|less than|greater than) .*|n[./]? ?d\.?|b\.?d\.?l?\.?|b?lo[dq]|blq|trace|not detected",
    re.IGNORECASE,
)
_CURRENCY_CODES = "USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD"
_NUMBER_WITH_AFFIXES = re.compile(
    rf"(?:[<>≤≥~≈]=? ?)?\(?[-+]?(?P<currency>(?:[A-Z]{{0,2}}[$€£¥₹]|{_CURRENCY_CODES}) ?)?[-+]?"
    r"(?P<digits>\.?\d+(?:[.,'_]\d+| \d{3}(?!\d))*(?:[eE][-+]?\d+)?)\)? ?(?P<suffix>(?!\d).*)"
)
# After an integer, other letters are a label and not a unit: "4th", "2a", "7 north".
_UNIT = re.compile(
    r"(?:[pnμumcdhkg]?(?:m|g|l|s|mol|hz|pa|w|v|j|cal|bar|eq|u|iu|gy|bq)|[kmgt]b|[cdfhky]|in|inch|inches|ft|feet"
    r"|(?:milli|centi|kilo)?(?:meter|metre|gram|liter|litre)|yd|mi|mile|lb|pound|oz|ton|cc|ppm|ppb|bpm|rpm|mph|psi|mmhg|db"
    rf"|sec|second|min|minute|hr|hour|day|wk|week|mo|month|yr|year|deg|degree|percent|unit|{_CURRENCY_CODES})s?(?![a-z]).*"
    r"|[^a-z].*|.*/.*|",
    re.IGNORECASE,
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:r?uary|ch|il|e|y|ust|t|t?ember|ober)?"
_DATE_OR_TIME = re.compile(
    r"(?:[a-z]+,? )?"  # a day of the week
    r"(?:\d{1,4}([-/.])\d\d?\1\d{1,4}|(?:19|20)\d\d[-/](?:0\d|1[0-2])|\d\d?/(?:19|20)\d\d|\d\d?:[0-5]\d"
    r"|\d{4}\W?q[1-4]|q[1-4]\W?\d{4}"
    rf"|\d+(?:st|nd|rd|th)?\W*{_MONTH}(?![a-z])|{_MONTH}\W*\d+)(?!\d).*",
    re.IGNORECASE,
)
_CENSORED_ADVICE = (
    "Entries beyond a detection limit are censored, and treating them as missing would bias the class means. "
    "Replace each with a number, such as half of a lower limit."
)
_CATEGORICAL_ADVICE = "If the entries are categories, give the column a categorical dtype."
_ASCII_PUNCTUATION = str.maketrans("‐‑‒–—−‘’“”", "------''\"\"")


class InvalidColumnsError(ValueError):
    """An error that reports all invalid columns. `problems` maps each column name to the text that follows it."""

    def __init__(self, problems: dict[str, str]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        names_by_problem = defaultdict(list)
        for name, problem in self.problems.items():
            names_by_problem[problem].append(name)
        return "\n".join(f"Column {format_names(names, 50)} {problem}" for problem, names in names_by_problem.items())


def normalize_text(text: object) -> str:
    """Normalize text to NFKC, with ASCII dashes and quotes, single spaces and no invisible characters."""
    normalized = unicodedata.normalize("NFKC", str(text)).translate(_ASCII_PUNCTUATION)
    visible = "".join(character for character in normalized if unicodedata.category(character) != "Cf")
    return " ".join(visible.split())


def find_infinite_columns(values: Array, names: Iterable[str]) -> dict[str, str]:
    """Return an error message, by name, for each column of `values` (n, p) that reaches `MAX_MAGNITUDE`."""
    if values.dtype.kind != "f" or compute_sum_of_squares(values) < MAX_MAGNITUDE**2:
        return {}
    is_infinite = (np.abs(values) >= np.float64(MAX_MAGNITUDE)).any(axis=0)
    return {name: _INFINITE_MESSAGE for name, has_infinite in zip(names, is_infinite, strict=True) if has_infinite}


def is_empty(column: pd.Series) -> bool:
    """Return whether every entry is null or blank."""
    return all(isinstance(entry, str) and not entry.strip() for entry in column.dropna())


def is_text(column: pd.Series, name: str) -> bool:
    """Return whether the column holds text. Raise InvalidColumnsError if it holds neither text nor real numbers."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.categories.dtype.kind not in "biuf"
    if isinstance(column.dtype, pd.ArrowDtype):
        column = column.astype(object)
    inferred_type = pd.api.types.infer_dtype(column, skipna=True)
    if inferred_type == "complex":
        raise InvalidColumnsError(
            {name: "is complex. Complex data not supported: convert it to real numbers, or drop it."}
        )
    is_nested = inferred_type == "mixed" and isinstance(column.dropna().iloc[0], list | tuple | np.ndarray)
    if (
        inferred_type in _DATES_AND_RANGES
        or is_nested
        or (inferred_type == "mixed" and all(isinstance(entry, dict) for entry in column.dropna()))
    ):
        advice = "Convert it to real numbers, or drop it."
        raise InvalidColumnsError({name: f"contains dates, times, ranges or lists, which cannot be features. {advice}"})
    return inferred_type in ("string", "bytes") or (
        inferred_type.startswith("mixed") and any(isinstance(entry, str) for entry in column)
    )


def describe_non_categorical_text(column: pd.Series, entries: set[str]) -> str | None:
    """Return why a text column with these distinct `entries` is not categorical, or None if they are levels."""
    if len(entries) > 2:
        problem = describe_non_numeric_entries(column)
    else:
        problem = (
            _describe_invalid_entries(find_non_numeric_entries(column)) if _are_malformed_numbers(entries) else None
        )
    return f"{problem} {_CATEGORICAL_ADVICE}" if problem else describe_formatted_values(entries)


def describe_formatted_values(entries: Collection[str]) -> str | None:
    """Return an error message if most of the distinct `entries` are dates or formatted numbers, and otherwise None.

    Quantities repeat one format with different values, as in "5 mm", "6 mm", "7 mm". Ranges such as "18-24"
    do not. A format needs three values, because two levels are coded in the same way as two numbers.
    """
    formats = {entry: _get_format(entry) for entry in entries}
    format_counts = Counter(formats.values())
    formatted = sorted(entry for entry, key in formats.items() if key is not None and format_counts[key] > 2)
    if 2 * len(formatted) <= len(entries):
        return None
    if formats[formatted[0]] == "date":
        problem = (
            f"contains dates or times as text ({format_names(formatted, 3)}). "
            "Convert them to numbers, or drop the column."
        )
    else:
        problem = _describe_invalid_entries(sorted(filterfalse(DECIMAL_NUMBER_PATTERN.fullmatch, entries)) or formatted)
    return f"{problem} {_CATEGORICAL_ADVICE}"


def _get_format(entry: str) -> str | None:
    """Return "date", or the entry with "#" in place of its number and any inequality sign, or None for other text."""
    if _DATE_OR_TIME.fullmatch(entry):
        return "date"
    if match := _NUMBER_WITH_AFFIXES.fullmatch(entry):
        is_quantity = not match["digits"].isdigit() or _UNIT.fullmatch(match["suffix"])
        return f"{match['currency'] or ''}#{match['suffix']}" if is_quantity else None
    return "#" if _CENSORED.fullmatch(entry) and not any(map(str.isdigit, entry)) else None


def _are_malformed_numbers(entries: set[str]) -> bool:
    """Return whether one or two entries are measurements ("0.5", "<0.01") rather than levels ("0", ">0")."""
    numbers = {entry for entry in entries if DECIMAL_NUMBER_PATTERN.fullmatch(entry)}
    others = entries - numbers
    if others and all(_DECIMAL_COMMA.fullmatch(entry) for entry in others):
        return True
    if not numbers:  # two detection limits overlap, so they cannot be levels
        return len(others) == 2 and all(entry.startswith(("<", "≤")) for entry in others)
    if not others:
        return False
    number, other = *numbers, *others
    return "." in number or (_CENSORED.fullmatch(other) is not None and not other.startswith((">", "≥")))


def find_non_numeric_entries(column: pd.Series) -> list[str]:
    """Return the distinct entries that are not numbers, blank or "nan", in order of appearance."""
    entries = pd.Series(column.dropna().unique(), dtype=object).astype(str)
    return entries[parse_numbers(entries).isna() & ~entries.str.strip().str.lower().isin(["", "nan"])].tolist()


def parse_numbers(column: pd.Series) -> pd.Series:
    """Return the entries as numbers, with NaN for any that are not. The Unicode minus sign is read as "-"."""
    entries = column.astype(object)
    numbers = pd.to_numeric(entries, errors="coerce")
    unparsed = entries.where(numbers.isna()).astype("str").str.replace("\N{MINUS SIGN}", "-")
    return numbers.where(numbers.notna(), pd.to_numeric(unparsed, errors="coerce"))


def describe_non_numeric_entries(column: pd.Series) -> str | None:
    """Return an error message for the non-numeric entries of a numeric column, or None if it is mostly text."""
    invalid_entries = find_non_numeric_entries(column)
    text_entries = _find_text_entries(invalid_entries)
    entries = column.dropna().astype(str)
    # Counting distinct entries too catches a column in which most values lie under a detection limit.
    if entries.isin(text_entries).mean() >= 0.5 and 2 * len(text_entries) >= entries.nunique():
        return None
    return _describe_invalid_entries(invalid_entries)


def _find_text_entries(invalid_entries: list[str]) -> set[str]:
    """Return the entries that are not numbers with decimal or thousands commas."""
    return {
        entry for entry in invalid_entries if not (_DECIMAL_COMMA.fullmatch(entry) or _THOUSANDS_COMMA.fullmatch(entry))
    }


def _describe_invalid_entries(invalid_entries: list[str]) -> str:
    text_entries = _find_text_entries(invalid_entries)
    decimal_entries = [entry for entry in invalid_entries if _DECIMAL_COMMA.fullmatch(entry)]
    thousands_entries = [entry for entry in invalid_entries if _THOUSANDS_COMMA.fullmatch(entry)]
    advice = []
    if any(_CENSORED.fullmatch(normalize_text(entry)) for entry in text_entries):
        advice.append(_CENSORED_ADVICE)
    elif any(_NUMBER_WITH_AFFIXES.fullmatch(normalize_text(entry)) for entry in text_entries):
        advice.append("Write each as a plain number, with no unit, symbol or digit separator.")
    elif text_entries:
        advice.append("Correct those entries, or leave them blank to treat them as missing values.")
    if set(decimal_entries) - set(thousands_entries):
        advice.append("The commas look like decimal commas: read the file with pandas.read_csv(..., decimal=',').")
    elif thousands_entries:
        advice.append(
            "Read the file with pandas.read_csv(..., thousands=',') if the commas separate thousands, "
            "or with decimal=',' if they are decimal commas."
        )
    ordered_entries = sorted(invalid_entries, key=lambda entry: entry not in text_entries)
    return f"looks numeric, but has entries that are not numbers: {format_names(ordered_entries)}. {' '.join(advice)}"

"""The package's warning categories, and helpers that format messages."""

import contextlib
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

# `progress_bar`, as a decorator, inserts a contextlib frame between this package's frames.
_INTERNAL_FILE_PREFIXES = (str(Path(__file__).parent.parent), contextlib.__file__.removesuffix(".py"))


class MonteCarloWarning(UserWarning):
    """A warning that a result is imprecise, because it was estimated from a finite number of posterior draws.

    One cause is a row that is far from every class. More draws do not help such a row, so use the estimator's
    `typicality` method to find it. Another cause is a class with few rows for the number of features. In that case,
    refit with a larger value of `draws`, or use `BayesianRDA`, whose probabilities have no Monte Carlo error.

    Examples
    --------
    >>> import warnings
    >>> from bayesda import MonteCarloWarning
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", MonteCarloWarning)  # raise instead of returning a noisy result
    """


class DataWarning(UserWarning):
    """A warning about the data, such as a dropped column, an outlier or a violated assumption.

    The message names the columns, values or labels concerned, and says what to do about them.

    Examples
    --------
    >>> import warnings
    >>> from bayesda import BayesianRDA, DataWarning
    >>> with warnings.catch_warnings(record=True, action="always", category=DataWarning) as caught:
    ...     model = BayesianRDA().fit([[0, 7], [1, 7], [5, 7], [6, 7]], [0, 0, 1, 1])
    >>> str(caught[0].message)[:27]
    "The column 'x1' was dropped"
    """


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning that is attributed to the first caller outside this package."""
    warnings.warn(message, category, skip_file_prefixes=_INTERNAL_FILE_PREFIXES)


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    """Return the quoted `names`, separated by commas. A long list is truncated, with a count of the rest."""
    quoted = [repr(name.item() if isinstance(name, np.generic) else name) for name in names]
    return ", ".join(quoted[:max_count]) + (f" and {len(quoted) - max_count} more" if len(quoted) > max_count else "")


def join_names(names: Iterable[object], max_count: int = 8) -> str:
    """Return the quoted `names` as a phrase, such as "'a', 'b' and 'c'". A long list is truncated."""
    items = list(names)
    if not 1 < len(items) <= max_count:
        return format_names(items, max_count)
    return f"{format_names(items[:-1], max_count)} and {format_names(items[-1:])}"


def name_items(noun: str, names: Collection[object], singular_verb: str = "", plural_verb: str = "") -> str:
    """Return a phrase that agrees in number with `names`, such as "class 'a' is" or "classes 'a' and 'b' are"."""
    if len(names) == 1:
        return f"{noun} {join_names(names)} {singular_verb}".rstrip()
    return f"{noun}{'es' if noun.endswith('s') else 's'} {join_names(names)} {plural_verb}".rstrip()

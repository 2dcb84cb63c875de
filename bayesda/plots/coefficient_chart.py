"""The plot of standardized feature coefficients."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayesda.estimators.report_methods import DiscriminantAnalysis
from bayesda.functions import get_fit
from bayesda.inference.fit import Fit
from bayesda.plots.drawing import COLORS, draw_intervals, escape_math_text, get_or_create_axes, show_note
from bayesda.reports.canonical_variates import compute_canonical_variates
from bayesda.reports.dimensionality import compute_dimension_table
from bayesda.reports.linear_rule import draw_log_odds
from bayesda.scoring.intervals import Interval
from bayesda.utils.arrays import Array
from bayesda.utils.constants import MAX_DISPLAYED_ITEMS
from bayesda.utils.progress import progress_bar

# Features count as a sequence above this count, if the median correlation of adjacent features is this high.
_MIN_CURVE_FEATURES, _MIN_NEIGHBOR_CORRELATION = 50, 0.5


def _has_ordered_features(fit: Fit) -> bool:
    """Return whether the features have monotonic numeric names, or adjacent ones correlate far more than distant."""
    column_indices, p = fit.space.column_indices, fit.space.n_features
    if p <= _MIN_CURVE_FEATURES or fit.columns.levels:
        return False
    if _parse_numeric_names(fit) is not None or fit.statistics is None:
        return _parse_numeric_names(fit) is not None
    sample_indices = np.linspace(0, p // 2 - 1, 100).astype(int)

    def compute_correlation_distance(lag: int) -> float:
        first, second = column_indices[sample_indices], column_indices[sample_indices + lag]
        sums_of_squares = (
            fit.require_statistics().compute_sums_of_squares().sum(axis=0).clip(np.finfo(float).tiny ** 0.5)
        )
        products = fit.require_statistics().compute_pooled_cross_products(first, second).diagonal()
        return 1 - float(np.median(products / np.sqrt(sums_of_squares[first] * sums_of_squares[second])))

    return compute_correlation_distance(1) < (1 - _MIN_NEIGHBOR_CORRELATION) * min(
        compute_correlation_distance(p // 2), 1
    )


def _parse_numeric_names(fit: Fit) -> Array | None:
    """Return the feature names as numbers, such as wavelengths, or None unless they are numeric and monotonic."""
    numeric_names = pd.Index(pd.to_numeric(fit.feature_names, errors="coerce"))
    is_monotonic = numeric_names.is_monotonic_increasing or numeric_names.is_monotonic_decreasing
    return numeric_names.to_numpy() if is_monotonic and not numeric_names.hasnans else None


def _draw_curve(ax: Axes, fit: Fit, table: Array) -> None:
    if (positions := _parse_numeric_names(fit)) is None:
        positions = fit.space.column_indices
        ticks = np.unique(np.linspace(0, len(positions) - 1, MAX_DISPLAYED_ITEMS).astype(int))
        ax.set_xticks(positions[ticks], [escape_math_text(name) for name in fit.feature_names[ticks]])
    ax.axhline(0, color="0.6", linestyle=":")
    ax.fill_between(positions, table[:, 1], table[:, 2], color=COLORS[0], alpha=0.25, linewidth=0)
    ax.plot(positions, table[:, 0], color=COLORS[0], linewidth=1)
    ax.set(xlabel="Feature", xlim=positions[[0, -1]])


@progress_bar("Plotting")
def coefficients(
    model: DiscriminantAnalysis,
    a: Any = None,
    b: Any = None,
    *,
    component: int = 1,
    most: int = 20,
    curve: bool | None = None,
    ci_prob: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the largest standardized coefficients with their intervals or, for a spectrum, all of them as a curve.

    Parameters
    ----------
    model : BayesianLDA, BayesianQDA or BayesianRDA
        A fitted model.
    a, b : label, optional
        Two classes of a `BayesianLDA`, to show the coefficients of the log odds of `a` against `b`. By default, the
        plot shows the coefficients of a canonical variate, if that is statistically significant.
    component : int, default 1
        The canonical variate to show, counted from 1. It cannot be combined with `a` and `b`.
    most : int, default 20
        The number of features to show.
    curve : bool, optional
        Whether to draw every feature in column order, with a pointwise band. The default is True for more than 50
        features whose names are increasing or decreasing numbers, or that are highly correlated with their neighbors.
    ci_prob : float, optional
        The probability mass of the intervals. Defaults to the value in ArviZ's `rcParams`, 0.89.
    ax : Axes, optional
        The matplotlib axes to draw on. By default, a new figure is created.

    Returns
    -------
    Axes
        The axes that contain the plot.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, Jeffreys, plots
    >>> X, y = load_iris(return_X_y=True)
    >>> model = BayesianLDA(Jeffreys()).fit(X, y)
    >>> len(plots.coefficients(model, 2, 1, most=3).get_yticks())
    3
    """
    fit = get_fit(model)
    interval = Interval.from_arguments(ci_prob)
    if a is None and b is None:
        dimensions = compute_dimension_table(fit)
        if not isinstance(component, Integral) or component not in dimensions.index:
            raise ValueError(f"component must be an integer from 1 to {len(dimensions)}; got {component!r}.")
        if not dimensions.loc[component, "supported"]:
            scope = f" along variate {component}" if dimensions["supported"].any() else ""
            return show_note(
                ax, f"The class means do not differ significantly{scope},\nso there are no coefficients to show."
            )
        variates = compute_canonical_variates(fit, dimensions, interval, n_components=component)
        table = variates["standardized"].values[:, -1]
        title = f"Coefficient of canonical variate {component}"
    elif component != 1:
        raise ValueError(f"component={component!r} selects a canonical variate, so it cannot be combined with a and b.")
    elif fit.posterior.shared:
        table = interval.summarize(draw_log_odds(fit, a, b)["coef"]).values * fit.space.scale[:, None]
        title = f"Log odds of {escape_math_text(a)} against {escape_math_text(b)}"
    else:
        raise ValueError(
            "a and b apply only to BayesianLDA, whose log odds are linear in the features. "
            "Omit them to plot the first canonical variate."
        )
    ax = get_or_create_axes(ax)
    title += f"\nper within-class standard deviation, with {interval.description}"
    if _has_ordered_features(fit) if curve is None else curve:
        _draw_curve(ax, fit, table)
        ax.set_ylabel(title)
    else:
        order = np.argsort(np.abs(table[:, 0]))[::-1][:most]
        ax.axvline(0, color="0.6", linestyle=":")
        draw_intervals(ax, table[order], fit.feature_names[order])
        ax.set_xlabel(title)
    return ax

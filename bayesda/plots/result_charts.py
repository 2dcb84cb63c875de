"""Plots of a feature selection path, of one row's explanation, and of class proportions."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayesda.estimators.report_methods import DiscriminantAnalysis
from bayesda.evaluation.feature_selection import Selection
from bayesda.functions import get_fit
from bayesda.plots.drawing import COLORS, add_legend, draw_intervals, escape_math_text, get_or_create_axes
from bayesda.scoring.explanation import draw_explanations
from bayesda.scoring.intervals import INTERVAL_COLUMNS, Interval
from bayesda.tables.table import read_table


def selection(result: Selection, *, ax: Axes | None = None) -> Axes:
    """Draw the cross-validated log-loss as features are added, and mark the selected subset.

    Parameters
    ----------
    result : Selection
        The result of `bayesda.select_features`.
    ax : Axes, optional
        The matplotlib axes to draw on. By default, a new figure is created.

    Returns
    -------
    Axes
        The axes that contain the plot.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, Jeffreys, plots, select_features
    >>> result = select_features(BayesianLDA(Jeffreys()), *load_iris(return_X_y=True, as_frame=True))
    >>> plots.selection(result).get_yticklabels()[0].get_text()
    '0: none'
    """
    path = result.path
    names = []
    for size, added, stability in zip(path.index, path["features"], path["stability"], strict=True):
        if len(added) == 1:
            names.append(f"{size}: + {added[0]}" + ("" if np.isnan(stability) else f" ({stability:.0%})"))
        else:
            names.append(f"{size}: + {len(added)} more" if added else f"{size}: none")
    ax = get_or_create_axes(ax)
    losses = path["log_loss"].to_numpy()
    draw_intervals(ax, losses[:, None] + np.outer(path["se"], [0, -1, 1]), names)
    selected_index = path.index.tolist().index(len(result.selected))
    (marker,) = ax.plot(
        losses[selected_index], -selected_index, "o", markersize=13, markerfacecolor="none", color=COLORS[1]
    )
    add_legend(ax, [(marker, "selected"), (ax.axvline(losses.min(), color="0.6", linestyle=":"), "lowest log-loss")])
    ax.set(
        xlabel="Cross-validated log-loss, ± one standard error",
        ylabel="Number of features: feature added (selection frequency)",
    )
    return ax


def explanation(
    model: DiscriminantAnalysis,
    X: Any,
    a: Any,
    b: Any,
    *,
    most: int = 12,
    ci_prob: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each feature's contribution to the log odds of one row, as computed by `BayesianLDA.explain`.

    Parameters
    ----------
    model : BayesianLDA, BayesianQDA or BayesianRDA
        A fitted model.
    X : array-like or DataFrame of shape (1, n_features)
        The row to explain.
    a, b : label
        The two classes to compare. Positive bars favor `a`, and negative bars favor `b`.
    most : int, default 12
        The number of features to show, largest contribution first. The others are summed in one bar.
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
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> model = BayesianLDA(Jeffreys()).fit(X, y)
    >>> plots.explanation(model, X[100:101], 2, 1).get_yticklabels()[0].get_text()
    'petal width (cm) = 2.5'
    """
    fit, interval = get_fit(model), Interval.from_arguments(ci_prob)
    table = read_table(X, fit.columns)
    if len(table) != 1:
        raise ValueError(f"X must have exactly one row; got {len(table)}. Pass X.iloc[[i]], or X[[i]] for an array.")
    draws = draw_explanations(fit, table, a, b).values.reshape(-1, len(fit.columns.input_names) + 1)
    order = np.argsort(-np.abs(draws[:, :-1].mean(axis=0)), kind="stable")
    cells = pd.DataFrame(table.data).astype(object).iloc[0].tolist()
    bars = [(_format_cell_label(fit.columns.input_names[j], cells[j]), draws[:, j]) for j in order[:most]]
    if len(order) > most:
        bars.append((f"{len(order) - most} others", draws[:, order[most:]].sum(axis=1)))
    bars += [("prior", draws[:, -1]), ("total", draws.sum(axis=1))]
    contributions = np.array([bar_draws for _, bar_draws in bars])
    estimates, positions = contributions.mean(axis=1), -np.arange(len(bars))
    ax = get_or_create_axes(ax)
    ax.barh(positions, estimates, color=[*np.where(estimates[:-1] > 0, *COLORS[:2]), "0.5"], alpha=0.7)
    ax.hlines(positions, *interval.compute_bounds(contributions).T, color="black", linewidth=1)
    ax.axvline(0, color="0.6", linestyle=":")
    ax.set_yticks(positions, [escape_math_text(name) for name, _ in bars])
    ax.set_xlabel(f"Log odds of {escape_math_text(a)} against {escape_math_text(b)}, with {interval.description}")
    return ax


def _format_cell_label(name: str, cell: Any) -> str:
    if pd.isna(cell):
        return f"{name} missing"
    return f"{name} = {cell:.4g}" if isinstance(cell, float) else f"{name} = {cell}"


def shares(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw the estimated class proportions with their intervals.

    The classes are in the order of an ordered categorical `y`, and otherwise sorted by proportion.

    Parameters
    ----------
    table : DataFrame
        The result of the model's `class_shares` method.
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
    >>> plots.shares(BayesianLDA(Jeffreys()).fit(X[::2], y[::2]).class_shares(X[1:75:2])).get_xlabel()
    'Proportion of the population, with 89% interval'
    """
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"table must be the DataFrame that class_shares(X) returns; got a {type(table).__name__}.")
    has_class_order = isinstance(table.index, pd.CategoricalIndex) and table.index.dtype.ordered  # type: ignore[union-attr]
    ordered = table if has_class_order else table.sort_values("estimate", ascending=False, kind="stable")
    interval = Interval.from_arguments(table.attrs.get("ci_prob"), table.attrs.get("ci_kind"))
    ax = get_or_create_axes(ax)
    draw_intervals(ax, ordered[INTERVAL_COLUMNS].to_numpy(), ordered.index)
    ax.set_xlim(left=0)
    ax.set_xlabel(f"Proportion of the population, with {interval.description}")
    return ax

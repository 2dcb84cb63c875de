"""Decision regions over two features."""

import warnings
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Patch

from bayesda.estimators.report_methods import DiscriminantAnalysis
from bayesda.functions import get_fit
from bayesda.inference.fit import Fit
from bayesda.plots.drawing import add_legend, escape_math_text, get_class_color, get_or_create_axes, scatter_classes
from bayesda.scoring import probabilities
from bayesda.scoring.discriminant_scores import SMALL_MODEL_MEANS, compute_draw_agreement
from bayesda.scoring.intervals import Interval
from bayesda.utils.arrays import Array
from bayesda.utils.messages import MonteCarloWarning, format_names
from bayesda.utils.progress import progress_bar

# Grid points per axis. Each point is a full row that is scored for every class, so larger models get a coarser grid.
_MAX_GRID_SIZE, _MIN_GRID_SIZE = 90, 36


def _select_feature_pair(fit: Fit, features: Any) -> list[int]:
    """Return the indices of two input columns. An integer is matched as a column name first, then as an index."""
    names = fit.columns.input_names
    if features is None:
        feature_indices = sorted(
            np.unique(fit.columns.input_indices[fit.space.column_indices]).tolist(),
            key=lambda j: names[j] in fit.columns.levels,
        )[:2]
    else:
        feature_indices = [names.index(str(feature)) if str(feature) in names else feature for feature in features]
    if len(set(feature_indices)) != 2 or not all(j in range(len(names)) for j in feature_indices):
        raise ValueError(
            f"features must name two different columns among {format_names(names)}; got {features!r}. "
            "For a model with one feature, use plots.canonical."
        )
    return feature_indices


def _build_grid(values: Array, axis_columns: list[Array], n_classes: int) -> tuple[Array, Array, Array, Array]:
    """Return the plotted points (n, 2), the grid's x and y coordinates, and the grid's full rows.

    `axis_columns` has the coded column indices of each axis. An axis with several is a categorical feature, whose
    levels are at 0, 1 and so on. The other columns of the grid are predicted by linear regression on the plotted ones.
    """
    points = np.column_stack(
        [values[:, columns].argmax(axis=1) if len(columns) > 1 else values[:, columns[0]] for columns in axis_columns]
    )
    low, high = points.min(axis=0).astype(float), points.max(axis=0).astype(float)
    margin = np.where([len(columns) > 1 for columns in axis_columns], 0.49, 0.06 * (high - low) + (high == low))
    grid_size = np.clip(
        _MAX_GRID_SIZE * (SMALL_MODEL_MEANS / (n_classes * values.shape[1])) ** (1 / 3), _MIN_GRID_SIZE, _MAX_GRID_SIZE
    )
    xs, ys = np.linspace(low - margin, high + margin, int(grid_size)).T
    coordinates = (mesh.reshape(-1, 1) for mesh in np.meshgrid(xs, ys))
    plane = np.hstack(
        [
            coordinate.round() == np.arange(len(columns)) if len(columns) > 1 else coordinate
            for coordinate, columns in zip(coordinates, axis_columns, strict=True)
        ]
    )
    plotted_columns, scale = np.concatenate(axis_columns), np.repeat(margin, [len(columns) for columns in axis_columns])
    mean = np.ma.masked_invalid(values.astype(float)).mean(axis=0).filled(np.nan)
    slopes = np.linalg.lstsq(
        (values[:, plotted_columns] - mean[plotted_columns]) / scale, np.nan_to_num(values - mean)
    )[0]
    grid = mean + (plane - mean[plotted_columns]) / scale @ slopes
    grid[:, plotted_columns] = plane
    return points, xs, ys, grid


@progress_bar("Plotting")
def regions(
    model: DiscriminantAnalysis,
    X: Any,
    y: Any,
    features: Any = None,
    *,
    ci_prob: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the decision regions over two features, with a gray band that shows the uncertainty of each boundary.

    Parameters
    ----------
    model : BayesianLDA, BayesianQDA or BayesianRDA
        A fitted model.
    X : array-like or DataFrame of shape (n_samples, n_features)
        The rows to show. A row in which either plotted feature is missing is omitted.
    y : array-like of shape (n_samples,)
        The class of each row.
    features : sequence of two names or positions, optional
        The features on the axes. The default is the first two numeric features. All other features are predicted by
        linear regression on these two, so a row's predicted class may differ from the region in which it lies.
    ci_prob : float, optional
        The posterior probability that the boundary lies in the band.
        Defaults to the value in ArviZ's `rcParams`, 0.89.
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
    >>> plots.regions(model, X, y, features=[2, 3]).get_xlabel()
    'x2'
    """
    fit = get_fit(model)
    prob = Interval.from_arguments(ci_prob).prob
    feature_indices = _select_feature_pair(fit, features)
    rows = fit.read_rows(X, y)[1]
    axis_columns = [np.flatnonzero(fit.columns.input_indices == j) for j in feature_indices]
    rows = rows.take(~np.isnan(rows.values[:, np.concatenate(axis_columns)]).any(axis=1))
    if not len(rows):
        names = format_names(fit.columns.input_names[j] for j in feature_indices)
        raise ValueError(f"No row has values for both of the features {names}. Choose other features.")
    points, xs, ys, grid = _build_grid(rows.values, axis_columns, len(fit.labels))
    table = probabilities.make_numeric_table(grid)
    with warnings.catch_warnings(action="ignore", category=MonteCarloWarning):  # the grid's corners are outliers
        scores = probabilities.compute_log_proba(fit, table)[:, fit.class_order]
    ax = get_or_create_axes(ax)
    for k in np.unique(scores.argmax(axis=1)):
        margin = (scores[:, k] - np.delete(scores, k, axis=1).max(axis=1)).reshape(len(ys), len(xs))
        ax.contourf(xs, ys, margin, [0, np.inf], colors=[to_rgba(get_class_color(k), 0.13)])
        ax.contour(xs, ys, margin, [0], colors="0.2", linewidths=1)
    band_color = to_rgba("0.45", 0.3)
    # A draw that disagrees gives the top class under 1/2, so Markov's inequality bounds the agreement from below.
    agreement = 2 * np.exp(scores.max(axis=1)) - 1
    if (is_uncertain := agreement < (3 + prob) / 4).any():
        agreement[is_uncertain] = compute_draw_agreement(fit, probabilities.make_numeric_table(grid[is_uncertain]))
    ax.contourf(xs, ys, agreement.reshape(len(ys), len(xs)), [-1, (1 + prob) / 2], colors=[band_color])
    band = (Patch(color=band_color, linewidth=0), f"{100 * prob:g}% band of\nthe boundary")
    class_ranks = np.argsort(fit.class_order)[rows.codes]
    add_legend(ax, [*scatter_classes(ax, points, class_ranks, fit.labels[fit.class_order]), band])
    for j, axis in zip(feature_indices, (ax.xaxis, ax.yaxis), strict=True):
        axis.set_label_text(escape_math_text(fit.columns.input_names[j]))
        if levels := fit.columns.levels.get(fit.columns.input_names[j]):
            axis.set_ticks(range(len(levels)), [escape_math_text(level) for level in levels])
    ax.set(xlim=xs[[0, -1]], ylim=ys[[0, -1]])
    return ax

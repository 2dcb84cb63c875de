"""Rows and classes on the canonical variates."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from scipy import stats

from bayesda.distributions.gaussian import compute_psd_factor
from bayesda.estimators.report_methods import DiscriminantAnalysis
from bayesda.evaluation.held_out import is_training_data
from bayesda.functions import get_fit
from bayesda.inference.fit import Fit
from bayesda.plots.drawing import (
    MAX_COLORED_CLASSES,
    UNKNOWN_MARKER_SIZE,
    add_legend,
    annotate_points,
    get_class_color,
    get_or_create_axes,
    scatter_classes,
)
from bayesda.reports.dimensionality import compute_held_out_variates, has_few_rows_per_feature
from bayesda.scoring import probabilities
from bayesda.scoring.intervals import Interval
from bayesda.scoring.projection import Projection
from bayesda.statistics.rows import Rows
from bayesda.tables.containers import get_row_index
from bayesda.tables.labels import find_unlabeled_rows, read_group_names
from bayesda.tables.pairing import read_paired_column
from bayesda.utils.arrays import Array
from bayesda.utils.progress import progress_bar

# More names than this would hide the plot.
_MAX_NAMED_UNKNOWNS = 30


class _PlotData(NamedTuple):
    """The rows' `scores` (n, r) and `codes` (n,), and the class `centers` (K, r) and `covariances` (K or 1, r, r).

    `unlabeled` (m, r) has the scores of the rows without a label. For Student-t classes, `nu` (K or 1,) has the degrees
    of freedom and `covariances` the scale matrices. For Gaussian classes `nu` is infinite.
    """

    scores: Array
    codes: Array
    centers: Array
    covariances: Array
    unlabeled: Array
    nu: Array

    def reorder_classes(self, class_order: Array) -> _PlotData:
        """Return the data with one covariance and one `nu` per class, and the classes in `class_order` (K,)."""
        covariances, nu = (
            np.broadcast_to(values, (len(class_order), *values.shape[1:]))[class_order]
            for values in (self.covariances, self.nu)
        )
        codes = np.argsort(class_order)[self.codes]
        return self._replace(codes=codes, centers=self.centers[class_order], covariances=covariances, nu=nu)


def _split_by_label(fit: Fit, X: Any, y: Any, sample_weight: Any, groups: Any) -> tuple[Rows, Array, Array, pd.Index]:
    """Return the labeled rows, the values (m, P) and specimen indices (m,) of the others, and the specimens' names."""
    y = read_paired_column(y, get_row_index(X), "y")
    labels = np.full(len(X), None) if y is None else np.asarray(y, object).ravel().copy()
    is_unlabeled = find_unlabeled_rows(labels)
    labels[is_unlabeled] = fit.labels[0]
    table, rows = fit.read_rows(X, labels, sample_weight, groups)
    ids, names = read_group_names(groups, table)
    unknown_ids, specimen_indices = np.unique(ids[is_unlabeled], return_inverse=True)
    return rows.take(~is_unlabeled), rows.values[is_unlabeled], specimen_indices, names[unknown_ids]


def _read_variate_indices(variates: Any, projection: Projection) -> Array:
    """Return the indices in `projection` of the one-based `variates`, which default to the first two."""
    variate_count = int(projection.directions.any(axis=1).sum())
    if variates is None:
        return np.arange(min(variate_count, 2))
    numbers = list(variates) if pd.api.types.is_list_like(variates) else [variates]
    is_in_range = all(isinstance(number, Integral) and 1 <= int(number) <= variate_count for number in numbers)
    if not (is_in_range and len(numbers) == len(set(numbers)) in (1, 2)):
        raise ValueError(
            f"variates must be one or two different integers from 1 to {variate_count}, the model's number of "
            f"canonical variates; got {variates!r}."
        )
    return np.array(numbers) - 1


def _project_rows(fit: Fit, projection: Projection, values: Array) -> Array:
    if not len(values):
        return np.zeros((0, len(projection.directions)))
    return probabilities.map_blocks(fit, probabilities.make_numeric_table(values), projection.apply)


def _compute_fitted_plot_data(
    fit: Fit, rows: Rows, unlabeled: Array, projection: Projection, variate_indices: Array
) -> _PlotData:
    directions = projection.directions[variate_indices]
    centers = projection.apply(fit.posterior.mean_location())[:, variate_indices]
    covariances = directions @ fit.posterior.typical_covariance() @ directions.T
    nu = np.array([np.inf]) if fit.posterior.nu is None else np.median(fit.posterior.nu, axis=0)
    scores = _project_rows(fit, projection, rows.values)[:, variate_indices]
    return _PlotData(scores, rows.codes, centers, covariances, unlabeled, nu)


def _compute_held_out_plot_data(fit: Fit, rows: Rows, unlabeled: Array, variate_indices: Array) -> _PlotData:
    """Return held-out scores with their class means and pooled covariance, scaled to unit within-class variance.

    The `unlabeled` rows (m, P) get their average score over the same folds, so that the two sets are comparable.
    """
    held_out = compute_held_out_variates(fit, rows, unlabeled)
    scores, codes = held_out.aligned_scores[held_out.is_scored][:, variate_indices], rows.codes[held_out.is_scored]
    centers = np.full((len(fit.labels), len(variate_indices)), np.nan)
    centers[np.unique(codes)] = [scores[codes == k].mean(axis=0) for k in np.unique(codes)]
    residuals = scores - centers[codes]
    covariance = residuals.T @ residuals / (len(codes) - len(np.unique(codes)))
    sd = np.sqrt(covariance.diagonal()).clip(np.finfo(float).tiny ** 0.5)
    return _PlotData(
        scores / sd,
        codes,
        centers / sd,
        (covariance / np.outer(sd, sd))[None],
        held_out.unlabeled_scores[:, variate_indices] / sd,
        np.array([np.inf]),
    )


def _draw_densities(ax: Axes, plot_data: _PlotData, labels: Array) -> list[tuple[Any, object]]:
    """Draw each class's histogram and fitted density, and return the legend entries."""
    scores, codes, centers, covariances, unlabeled, nu = plot_data
    edges = np.histogram_bin_edges(np.vstack([scores, unlabeled, centers[~np.isnan(centers[:, 0])]]), 40)
    grid = np.linspace(edges[0], edges[-1], 200)
    entries: list[tuple[Any, object]] = []
    for k, label in enumerate(labels):
        if (codes == k).any():
            ax.hist(scores[codes == k, 0], edges.tolist(), density=True, color=get_class_color(k), alpha=0.35)
        density = stats.t.pdf(grid, nu[k], centers[k, 0], np.sqrt(covariances[k, 0, 0]))
        entries.append((ax.plot(grid, density, color=get_class_color(k), linestyle=("-", "--", ":")[k % 3])[0], label))
    return [*entries, (Line2D([], [], linestyle=""), "Curves: fitted\nclass densities")]


def _draw_plane(ax: Axes, plot_data: _PlotData, labels: Array, prob: float) -> list[tuple[Any, object]]:
    """Draw the rows and class ellipses, and return the legend entries. Many classes are faint, with no entries."""
    has_many_classes = len(labels) > MAX_COLORED_CLASSES
    angles = np.linspace(0, 2 * np.pi, 100)
    circle = np.stack([np.cos(angles), np.sin(angles)])
    for k, (center, nu) in enumerate(zip(plot_data.centers, plot_data.nu, strict=True)):
        radius = np.sqrt(stats.chi2.ppf(prob, 2) if np.isinf(nu) else 2 * stats.f.ppf(prob, 2, nu))
        ellipse = center[:, None] + radius * compute_psd_factor(plot_data.covariances[k]) @ circle
        ax.plot(*ellipse, color=get_class_color(k), alpha=0.25 if has_many_classes else 1)
    entries = scatter_classes(ax, plot_data.scores, plot_data.codes, labels)
    if has_many_classes:
        for points, _ in entries:
            points.set(alpha=0.4, sizes=[10])
        entries = []
    ax.set_aspect("equal", "datalim")
    ring = Line2D([], [], linestyle="", marker="o", markersize=13, markerfacecolor="none", color="0.3")
    return [*entries, (ring, f"contains {100 * prob:g}% of\nthe fitted class")]


@progress_bar("Plotting")
def canonical(
    model: DiscriminantAnalysis,
    X: Any,
    y: Any = None,
    *,
    variates: Sequence[int] | None = None,
    sample_weight: Any = None,
    groups: Any = None,
    ci_prob: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the rows on two canonical variates, with an ellipse for each class.

    Each ellipse contains a fraction `ci_prob` of the fitted distribution of its class. It shows the spread of the
    class, and is not a confidence region for its mean. With only one variate, the plot shows the histogram and fitted
    density of each class. With more than seven classes, each class is labeled at its center.

    With fewer than two rows per feature, a model separates its training rows even if their labels are random. Each
    training row is then projected by a fit that excludes it, and the axes are labeled "held out".

    Parameters
    ----------
    model : BayesianLDA, BayesianQDA or BayesianRDA
        A fitted model.
    X : array-like or DataFrame of shape (n_samples, n_features)
        The rows to show.
    y : array-like of shape (n_samples,), optional
        The class of each row. A row whose label is missing, or every row if `y` is omitted, is drawn as an unknown. Up
        to 30 unknowns are named: by `groups` if it is passed, and otherwise by the index of `X` or the row number.
        The replicates of an unknown are joined by lines, and named once.
    variates : sequence of int, optional
        The one or two canonical variates to show, numbered from 1, such as ``(1, 3)``. The default is the first two.
    sample_weight, groups : array-like of shape (n_samples,), optional
        The values that were passed to `fit`, extended to any unknowns. They are needed to hold out the training rows.
    ci_prob : float, optional
        The fraction of each fitted class inside its ellipse. Defaults to the value in ArviZ's `rcParams`, 0.89.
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
    >>> plots.canonical(model, X, y).get_xlabel()
    'Canonical variate 1 (99% of between-class variance)'
    """
    fit = get_fit(model)
    prob = Interval.from_arguments(ci_prob).prob
    rows, unlabeled, specimen_indices, unknown_names = _split_by_label(fit, X, y, sample_weight, groups)
    projection = Projection.from_fit(fit, fit.n_components)
    variate_indices = _read_variate_indices(variates, projection)
    if (
        has_few_rows_per_feature(fit)
        and groups is None
        and fit.replicates is not None
        and fit.replicates.matches_row_counts(rows)
    ):
        raise ValueError(
            "The model has few groups for its number of features, so each training row must be projected by a fit that "
            "excludes its group. Pass the same groups= as in fit."
        )
    is_held_out = has_few_rows_per_feature(fit) and is_training_data(fit, rows)
    if is_held_out:
        plot_data = _compute_held_out_plot_data(fit, rows, unlabeled, variate_indices)
    else:
        plot_data = _compute_fitted_plot_data(
            fit, rows, _project_rows(fit, projection, unlabeled)[:, variate_indices], projection, variate_indices
        )
    plot_data, labels = plot_data.reorder_classes(fit.class_order), fit.labels[fit.class_order]
    is_plane, has_many_classes = len(variate_indices) > 1, len(labels) > MAX_COLORED_CLASSES
    ax = get_or_create_axes(ax, (10, 7) if has_many_classes else None)
    if is_plane:
        entries, unknowns = _draw_plane(ax, plot_data, labels, prob), plot_data.unlabeled
        for i, axis in zip(variate_indices, (ax.xaxis, ax.yaxis), strict=True):
            note = ", held out" if is_held_out else f" ({projection.explained_ratio[i]:.0%} of between-class variance)"
            axis.set_label_text(f"Canonical variate {i + 1}{note}")
    else:
        entries, unknowns = _draw_densities(ax, plot_data, labels), np.pad(plot_data.unlabeled, ((0, 0), (0, 1)))
        number = "" if variates is None else f" {variate_indices[0] + 1}"
        ax.set(xlabel=f"Canonical variate{number}{', held out' if is_held_out else ''}", ylabel="Density within class")
    specimen_means = pd.DataFrame(unknowns).groupby(specimen_indices).mean().to_numpy()
    if len(specimen_means) < len(unknowns):
        segments = list(np.stack([unknowns, specimen_means[specimen_indices]], axis=1))
        ax.add_collection(LineCollection(segments, colors="black", linewidths=0.7, zorder=6))
    if len(unknowns):
        style: dict[str, Any] = {"marker": "X", "edgecolors": "white", "zorder": 7, "clip_on": is_plane}
        markers = ax.scatter(unknowns[:, 0], unknowns[:, 1], UNKNOWN_MARKER_SIZE**2, "black", **style)
        entries.insert(-1, (markers, "unknown"))
    add_legend(ax, entries)
    class_count = len(labels) if is_plane and has_many_classes else 0
    named_count = len(unknown_names) if len(unknown_names) <= _MAX_NAMED_UNKNOWNS else 0
    if named_count or class_count:
        annotate_points(
            ax,
            np.vstack([specimen_means[:named_count], plot_data.centers[:class_count].reshape(-1, 2)]),
            [*unknown_names[:named_count], *labels[:class_count]],
            ["black"] * named_count + [get_class_color(k) for k in range(class_count)],
            unknowns[specimen_indices < named_count],
        )
    return ax

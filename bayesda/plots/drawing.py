"""Colors, markers, legends and labels that the plots share."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke

from bayesda.utils.arrays import Array

# Okabe and Ito's palette, which color-blind readers can distinguish. Markers differ too.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^DvP<X>*"
_MAX_POINTS = 2000
# The number of entries in one column of a legend.
_LEGEND_ROWS = 20
# With more classes the colors repeat, so each class is labeled at its center.
MAX_COLORED_CLASSES = len(COLORS)
# The marker size of an unlabeled row, in points.
UNKNOWN_MARKER_SIZE = 8
# A label tries this many positions on a golden-angle spiral. The margin between labels is in points.
_CANDIDATE_POSITION_COUNT, _GOLDEN_ANGLE, _LABEL_MARGIN = 600, np.pi * (3 - np.sqrt(5)), 2.5


def get_or_create_axes(ax: Axes | None, figsize: tuple[float, float] | None = None) -> Axes:
    return plt.subplots(layout="compressed", figsize=figsize)[1] if ax is None else ax


def show_note(ax: Axes | None, text: str) -> Axes:
    ax = get_or_create_axes(ax)
    ax.text(0.5, 0.5, text, ha="center", va="center", transform=ax.transAxes)
    ax.set_axis_off()
    return ax


def escape_math_text(label: object) -> str:
    """Escape dollar signs, so that matplotlib does not typeset `label` as mathtext."""
    return str(label).replace("$", r"\$")


def get_class_color(k: int) -> str:
    return COLORS[k % len(COLORS)]


def add_legend(ax: Axes, entries: list[tuple[Any, Any]]) -> None:
    """Draw a legend to the right of the axes, where it cannot cover a boundary, a curve or a point."""
    # Explicit labels, since matplotlib hides those that start with an underscore.
    handles, labels = [handle for handle, _ in entries], [escape_math_text(label) for _, label in entries]
    legend = ax.legend(
        handles,
        labels,
        fontsize="small" if len(entries) <= _LEGEND_ROWS // 2 else "x-small",
        ncols=-(-len(entries) // _LEGEND_ROWS),
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
    )
    figure = ax.get_figure(root=True)
    if figure is not None and figure.get_layout_engine() is None:  # take the space from the axes, as a colorbar does
        box = ax.get_position(original=True)
        legend_width = legend.get_window_extent().width / ax.figure.bbox.width
        ax.set_position((box.x0, box.y0, max(box.width - legend_width, box.width / 2), box.height))
        ax.set_in_layout(True)  # set_position would exclude the axes from a later tight_layout


def draw_intervals(ax: Axes, table: Array, names: Any) -> None:
    """Draw a point and a line for each row (estimate, lower, upper) of `table`, from top to bottom."""
    positions = -np.arange(len(table))
    ax.hlines(positions, table[:, 1], table[:, 2], color=COLORS[0], linewidth=2)
    ax.plot(table[:, 0], positions, "o", color=COLORS[0], clip_on=False)
    ax.set_yticks(positions, [escape_math_text(name) for name in names], fontsize=min(10, 260 / len(table)))
    ax.set_ylim(0.4 - len(table), 0.6)


def annotate_points(ax: Axes, positions: Array, labels: list[Any], colors: list[str], markers: Array) -> None:
    """Draw each label at the free position nearest to its point in `positions` (m, 2), with a leader line.

    A position is free if it overlaps no other label, and none of the points in `markers` (l, 2).
    """
    ax.figure.get_figure(root=True).draw_without_rendering()  # type: ignore[union-attr]
    steps = np.arange(_CANDIDATE_POSITION_COUNT)
    spiral = 5 * np.sqrt(steps)[:, None] * np.c_[1.5 * np.cos(_GOLDEN_ANGLE * steps), np.sin(_GOLDEN_ANGLE * steps)]
    pixels_per_point, axes_box = ax.figure.dpi / 72, ax.get_window_extent()
    label_centers = ax.transData.transform(markers)
    label_sizes = np.full(markers.shape, UNKNOWN_MARKER_SIZE * pixels_per_point)
    for k in np.flatnonzero(np.isfinite(positions).all(axis=1)).tolist():
        style: dict[str, Any] = {
            "ha": "center",
            "va": "center",
            "fontsize": 8,
            "zorder": 8,
            "color": colors[k],
        }
        trial_text = ax.text(positions[k, 0], positions[k, 1], escape_math_text(labels[k]), fontweight="bold", **style)
        size = np.array(trial_text.get_window_extent().size) + _LABEL_MARGIN * pixels_per_point
        trial_text.remove()
        candidates = ax.transData.transform(positions[k]) + spiral * pixels_per_point
        overlap_counts = (
            (np.abs(candidates[:, None] - label_centers) < (size + label_sizes) / 2).all(axis=2).sum(axis=1)
        )
        overlap_counts += ((candidates - size / 2 < axes_box.min) | (candidates + size / 2 > axes_box.max)).any(axis=1)
        best_index = overlap_counts.argmin()
        label_centers, label_sizes = np.vstack([label_centers, candidates[best_index]]), np.vstack([label_sizes, size])
        leader_style = {"arrowstyle": "-", "color": colors[k], "linewidth": 0.7, "shrinkA": 0, "shrinkB": 0}
        annotation = ax.annotate(
            escape_math_text(labels[k]),
            tuple(positions[k]),
            tuple(spiral[best_index]),
            textcoords="offset points",
            arrowprops=leader_style if best_index else None,
            annotation_clip=False,
            fontweight="bold",
            path_effects=[withStroke(linewidth=2.5, foreground="white")],
            **style,
        )
        annotation.set_in_layout(False)


def scatter_classes(ax: Axes, points: Array, codes: Array, labels: Array) -> list[tuple[Any, object]]:
    """Draw each class, largest first, with one subsampling rate for all. Return the legend entries."""
    step = max(-(-len(points) // _MAX_POINTS), 1)
    size = 24 if len(points) < 1000 else 12
    handles = {}
    for k in np.argsort(-np.bincount(codes, minlength=len(labels)), kind="stable").tolist():
        xs, ys = points[codes == k][::step].T
        marker = _MARKERS[k % len(_MARKERS)]
        handles[k] = ax.scatter(
            xs, ys, size, get_class_color(k), marker=marker, edgecolors="white", linewidths=0.4, zorder=3
        )
    return [(handles[k], label) for k, label in enumerate(labels)]

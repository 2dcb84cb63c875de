"""ROC, threshold and calibration plots of an `Evaluation`."""

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bayesda.evaluation.metrics import Evaluation
from bayesda.plots.drawing import COLORS, add_legend, escape_math_text, get_or_create_axes
from bayesda.utils.progress import progress_bar


def _format_positive_class(report: Evaluation) -> str:
    labels = report.pos_label if isinstance(report.pos_label, list) else [report.pos_label]
    return " or ".join(map(escape_math_text, labels))


def _describe_reweighting(report: Evaluation) -> str:
    if report._positive_mask is None:
        population = "the class\nproportions in priors"
    else:
        population = f"a\nprevalence of {100 * report._compute_prevalence():.3g}%"
    return f"\nReweighted to {population}.\nProbabilities that assume\nanother population lie\noff the diagonal."


@progress_bar("Plotting")
def roc(report: Evaluation, *, ax: Axes | None = None) -> Axes:
    """Draw the ROC curve with its pointwise band, and mark the point of the current decision rule.

    Parameters
    ----------
    report : Evaluation
        The result of `bayesda.evaluate`. With more than two classes it requires a `pos_label`.
    ax : Axes, optional
        The matplotlib axes to draw on. By default, a new figure is created.

    Returns
    -------
    Axes
        The axes that contain the plot.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, Jeffreys, evaluate, plots
    >>> X, y = load_iris(return_X_y=True)
    >>> model = BayesianLDA(Jeffreys()).fit(X, y)
    >>> plots.roc(evaluate(model, X, y, loo=True, pos_label=2)).get_ylabel()
    'Sensitivity for 2'
    """
    points = report.roc
    rates = report.metrics["estimate"]
    auc, lower, upper = report.metrics.loc["AUC"]
    ax = get_or_create_axes(ax)
    ax.plot([0, 1], [0, 1], color="0.6", linestyle=":")
    x = points["false_positive_rate"]
    band = ax.fill_between(x, points["lower"], points["upper"], color=COLORS[0], alpha=0.25, linewidth=0)
    (line,) = ax.plot(x, points["sensitivity"], color=COLORS[0])
    (point,) = ax.plot(1 - rates["specificity"], rates["sensitivity"], "o", color=COLORS[1])
    rule_label = "default decision" if report.threshold is None else f"threshold {report.threshold:.3g}"
    add_legend(
        ax,
        [
            (line, f"AUC {auc:.3f}\n({lower:.3f} to {upper:.3f})"),
            (band, f"pointwise {100 * report.interval.prob:g}% band"),
            (point, rule_label),
        ],
    )
    ax.set(xlabel="False positive rate (1 − specificity)", ylabel=f"Sensitivity for {_format_positive_class(report)}")
    ax.set_aspect("equal")
    return ax


def thresholds(report: Evaluation, *, ax: Axes | None = None) -> Axes:
    """Draw the error rate, sensitivity and specificity against the threshold, with their intervals.

    Parameters
    ----------
    report : Evaluation
        The result of `bayesda.evaluate`. With more than two classes it requires a `pos_label`.
    ax : Axes, optional
        The matplotlib axes to draw on. By default, a new figure is created.

    Returns
    -------
    Axes
        The axes that contain the plot.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, Jeffreys, evaluate, plots
    >>> X, y = load_iris(return_X_y=True)
    >>> model = BayesianLDA(Jeffreys()).fit(X, y)
    >>> plots.thresholds(evaluate(model, X, y, loo=True, pos_label=2)).get_xlabel()
    'Threshold on the probability of 2'
    """
    table = report.by_threshold
    styles = {"error": ("black", "-"), "sensitivity": (COLORS[0], "--"), "specificity": (COLORS[1], "-.")}
    ax = get_or_create_axes(ax)
    entries = []
    for name, (color, style) in styles.items():
        ax.fill_between(
            table.index, table[f"{name}_lower"], table[f"{name}_upper"], color=color, alpha=0.2, linewidth=0
        )
        entries.append((ax.plot(table.index, table[name], color=color, linestyle=style)[0], name))
    ax.axvline(0.5 if report.threshold is None else report.threshold, color="0.6", linestyle=":")
    add_legend(ax, entries)
    ax.set(
        xlabel=f"Threshold on the probability of {_format_positive_class(report)}",
        ylabel=f"Rate, with {report.interval.description}",
    )
    ax.set_xlim(0, 1)
    return ax


def calibration(report: Evaluation, *, ax: Axes | None = None) -> Axes:
    """Draw the observed frequency of a class against its predicted probability.

    If `evaluate` was given `priors`, the frequencies are those of that population, and the legend says so. The points
    then lie off the diagonal, unless the model's probabilities assume the same class proportions.

    Parameters
    ----------
    report : Evaluation
        The result of `bayesda.evaluate`. The plot shows its positive class or, if it has none, each row's predicted
        class. The area of a point increases with its number of rows.
    ax : Axes, optional
        The matplotlib axes to draw on. By default, a new figure is created.

    Returns
    -------
    Axes
        The axes that contain the plot.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, Jeffreys, evaluate, plots
    >>> X, y = load_iris(return_X_y=True)
    >>> plots.calibration(evaluate(BayesianLDA(Jeffreys()), X, y, loo=True, pos_label=2)).get_xlabel()
    'Predicted probability of 2'
    """
    table = report.calibration
    class_description = "the assigned class" if report._positive_mask is None else _format_positive_class(report)
    ax = get_or_create_axes(ax)
    (diagonal,) = ax.plot([0, 1], [0, 1], color="0.6", linestyle=":")
    bars = ax.vlines(table["stated"], table["lower"], table["upper"], color=COLORS[0])
    ax.scatter(table["stated"], table["observed"], 12 + 120 * table["rows"] / table["rows"].max(), COLORS[0], zorder=3)
    entries = [(diagonal, "perfect calibration"), (bars, report.interval.description)]
    if report._priors is not None:
        entries.append((Line2D([], [], linestyle=""), _describe_reweighting(report)))
    add_legend(ax, entries)
    ax.set(xlabel=f"Predicted probability of {class_description}", ylabel="Observed frequency", aspect="equal")
    return ax

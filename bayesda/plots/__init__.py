"""Plots of fitted models and their results. Each function accepts matplotlib axes as `ax`, and returns the axes.

Legends are drawn to the right of the axes. For trace, rank and forest plots, pass a model's `idata_` to ArviZ.
"""

from bayesda.plots.boundaries import regions
from bayesda.plots.coefficient_chart import coefficients
from bayesda.plots.rates import calibration, roc, thresholds
from bayesda.plots.result_charts import explanation, selection, shares
from bayesda.plots.variates import canonical

__all__ = [
    "calibration",
    "canonical",
    "coefficients",
    "explanation",
    "regions",
    "roc",
    "selection",
    "shares",
    "thresholds",
]

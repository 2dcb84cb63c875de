"""The hyperparameters that BayesianRDA selected, with their interpretation."""

from typing import NamedTuple

import numpy as np
import pandas as pd

# The boundaries between low, medium and high values. An inverse temperature within about a sixth of 1 is medium.
_FRACTION_EDGES, _TEMPERATURE_EDGES = (0.25, 0.75), (0.85, 1.18)
# The interpretation of a low, a medium and a high value.
_MEANINGS = {
    "pooling": (
        "Each class has a separate covariance matrix, as in QDA.",
        "The class covariance matrices are partly pooled, between LDA and QDA.",
        "The classes share one covariance matrix, as in LDA.",
    ),
    "shrinkage": (
        "The correlations between features are close to their sample values.",
        "The correlations between features are partly shrunk toward zero.",
        "The correlations between features are shrunk almost to zero.",
    ),
    "heavy_tails": (
        "Most of the weight is on models with Gaussian tails.",
        "Part of the weight is on heavy-tailed models, which limit the effect of outliers.",
        "Most of the weight is on heavy-tailed models, which limit the effect of outliers.",
    ),
    "unskewed": (
        "Most of the weight is on models of the untransformed features.",
        "Part of the weight is on models that apply a power transformation to reduce skewness.",
        "Most of the weight is on models that apply a power transformation to reduce skewness.",
    ),
    "temperature": (
        "Calibration scales the log likelihoods down, to less extreme probabilities.",
        "Calibration leaves the log likelihoods nearly unchanged.",
        "Calibration scales the log likelihoods up, to more extreme probabilities.",
    ),
}


class EnsembleSummary(NamedTuple):
    """Weighted averages over the members. Each field except `temperature` is a fraction from 0 to 1.

    `temperature` multiplies the scores, so it is an inverse temperature. It is named after its row in `learned_`.
    """

    pooling: float
    shrinkage: float
    heavy_tails: float
    unskewed: float
    temperature: float

    def tabulate(self) -> pd.DataFrame:
        """Return a table with one row per field, and the columns `value` and `meaning`."""
        values = self._asdict()
        meanings = {
            name: _MEANINGS[name][np.digitize(value, _TEMPERATURE_EDGES if name == "temperature" else _FRACTION_EDGES)]
            for name, value in values.items()
        }
        return pd.DataFrame({"value": values, "meaning": meanings})

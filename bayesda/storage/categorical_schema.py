"""The document sections for the score terms of categorical features and of missing values. See `schema.py`."""

import numpy as np

from bayesda.distributions.categorical_regression import (
    CategoricalRegression,
    DiscreteRegression,
    GaussianRegression,
    GaussianTerm,
)
from bayesda.distributions.gaussian import GaussianDraws
from bayesda.distributions.levels import LevelCoding, LevelDistribution
from bayesda.ensemble.score_terms import LinearTerm, ScoreTerms
from bayesda.statistics.feature_layout import FeatureLayout
from bayesda.storage.document import Document

# Keys in the file, and the fields of `GaussianRegression` that they store.
_GAUSSIAN_FIELDS = {
    "prior_centre": "prior_center",
    "prior_covariance": "prior_covariance",
    "effect_covariance": "effect_covariance",
    "reach": "max_extrapolation_sd",
}
# Keys in the file, which are also the field names of `LevelDistribution`.
_LEVEL_KEYS = ("prior_counts", "counts", "trend_error", "covariance", "scoring_order")
# Keys in the file, which are also the field names of `LinearTerm`.
_TERM_KEYS = ("slopes", "if_observed", "if_missing")


def write_categorical_regression(regression: CategoricalRegression) -> Document:
    """Serialize the model of the categorical features. With no numeric features, the empty arrays are omitted."""
    has_numeric_features = bool(regression.slopes.size)
    section = {
        "category": regression.layout.category_indices,
        "slopes": regression.slopes if has_numeric_features else None,
        "residual": regression.residual,
        "effects": regression.effects,
    }
    if isinstance(regression, GaussianRegression):
        return (
            section
            | {"kind": "gaussian"}
            | {key: getattr(regression, field) for key, field in _GAUSSIAN_FIELDS.items()}
        )
    return (
        section
        | {key: getattr(regression.levels, key) for key in _LEVEL_KEYS}
        | {
            "kind": "discrete",
            "indicator_mask": regression.layout.indicator_mask,
            "center": regression.center,
            "scale": regression.scale,
            "numeric_means": regression.numeric_means if has_numeric_features else None,
            "numeric_covariance": regression.numeric_covariance if has_numeric_features else None,
        }
    )


def read_categorical_regression(section: Document) -> CategoricalRegression:
    """Invert `write_categorical_regression`."""
    has_numeric_features, residual, effects = section["slopes"] is not None, section["residual"], section["effects"]
    fields = {
        "slopes": section["slopes"] if has_numeric_features else residual[:, :0],
        "residual": residual,
        "effects": effects,
    }
    if section["kind"] == "gaussian":
        fields |= {field: section[key] for key, field in _GAUSSIAN_FIELDS.items()}
        return GaussianRegression(layout=FeatureLayout(section["category"]), **fields)
    layout = FeatureLayout(section["category"], section["indicator_mask"])
    return DiscreteRegression(
        layout=layout,
        levels=LevelDistribution(coding=LevelCoding.from_layout(layout), **{key: section[key] for key in _LEVEL_KEYS}),
        center=section["center"],
        scale=section["scale"],
        numeric_means=section["numeric_means"] if has_numeric_features else effects[:, :0],
        numeric_covariance=section["numeric_covariance"] if has_numeric_features else np.zeros((0, 0)),
        **fields,
    )


def write_score_terms(score_terms: ScoreTerms) -> Document:
    """Serialize the score terms of a BayesianRDA, except those that the section of the regression determines."""
    terms = {"shares": score_terms.level_proportions, "gaps": score_terms.missingness}
    numeric_draws = score_terms.regression.numeric_draws if isinstance(score_terms.regression, GaussianTerm) else None
    return {
        name: {key: getattr(term, key) for key in _TERM_KEYS} if isinstance(term, LinearTerm) else None
        for name, term in terms.items()
    } | {
        "numbers": numeric_draws and {"mean": numeric_draws.mean, "factor": numeric_draws.factor},
    }


def read_score_terms(section: Document, regression: CategoricalRegression | None) -> ScoreTerms:
    """Invert `write_score_terms`."""
    level_proportions, missingness = (
        section[name] and LinearTerm(*(section[name][key] for key in _TERM_KEYS)) for name in ("shares", "gaps")
    )
    if isinstance(regression, GaussianRegression):
        term = GaussianTerm(regression, GaussianDraws(section["numbers"]["mean"], section["numbers"]["factor"]))
        return ScoreTerms(regression=term, level_proportions=level_proportions, missingness=missingness)
    independent_term = regression and regression.compute_independent_term
    return ScoreTerms(regression=regression, level_proportions=independent_term, missingness=missingness)

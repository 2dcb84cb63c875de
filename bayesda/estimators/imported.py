"""The estimators that `from_posterior` returns. They hold draws but not their model, and so cannot be fitted."""

from typing import Any, NoReturn

from bayesda.estimators.lda_qda import BayesianLDA, BayesianQDA


class _ImportedPosteriorMixin:
    def __init__(self) -> None:
        """Accept no parameters, because the model is known only through its draws."""

    def fit(self, X: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise ValueError, because fitting would replace the user's model with the built-in one."""
        raise ValueError(
            "A model from from_posterior has only posterior draws, so it cannot be refitted, updated or converted to "
            "a PyMC model. Use bayesda.PyMCClassifier(build) for a model that can be refitted. For cross-validation "
            "without refitting, call loo(X, y)."
        )

    fit_statistics = partial_fit = to_pymc = fit


class ImportedLDA(_ImportedPosteriorMixin, BayesianLDA):  # type: ignore[misc]
    """An imported posterior with a shared Sigma. It has the methods of `BayesianLDA`, except those that fit."""


class ImportedQDA(_ImportedPosteriorMixin, BayesianQDA):  # type: ignore[misc]
    """An imported posterior with one Sigma per class. It has the methods of `BayesianQDA`, except those that fit."""

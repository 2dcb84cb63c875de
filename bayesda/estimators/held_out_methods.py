"""Leave-one-out and error rate methods, shared by all estimators."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from bayesda import evaluation, reports, scoring
from bayesda.estimators.prediction_methods import PredictionMethods
from bayesda.inference.fit import Fit
from bayesda.statistics.rows import Rows
from bayesda.tables.table import Table
from bayesda.utils.messages import format_names
from bayesda.utils.progress import progress_bar

if TYPE_CHECKING:
    import xarray as xr


class HeldOutMethods(PredictionMethods):
    """Cross-validation methods that do not require class means and covariances."""

    @property
    def _reportable_fit(self) -> Fit:
        """The fit, validated to have at least two classes. A bootstrap sample in bagging may contain only one."""
        if len(self._fit.labels) < 2:
            raise ValueError(
                f"Only class {format_names(self._fit.labels)} has rows with a sample_weight above 0, so the model "
                "always predicts it. This method needs at least two classes."
            )
        return self._fit

    def _read_training_data(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> tuple[Table, Rows] | None:
        return (
            None
            if X is None
            else evaluation.held_out.read_training_rows(self._reportable_fit, X, y, sample_weight, groups)
        )

    @progress_bar("Leaving rows out")
    def loo(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> evaluation.loo.LeaveOneOut:
        """Score each training row by leave-one-out cross-validation, which does not assume Gaussian classes.

        Most rows are scored without refitting: by an exact update for a closed-form posterior, and by Pareto-smoothed
        importance sampling for a sampled one. Where that would fail or be optimistically biased, the model is refitted,
        usually in ten folds. That is so for missing values, for `BayesianRDA` and, with the default priors, for
        categorical features. The heading of the printed result says which method was used. The prior class
        probabilities are fixed at `priors_`.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The features of the training rows, in any order. Other rows raise ValueError.
        y : array-like of shape (n_samples,)
            The class of each row.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row, as in `fit`.
        groups : array-like of shape (n_samples,), optional
            The subject or specimen of each row. Each group is held out as a unit, and counts as one observation.

        Returns
        -------
        LeaveOneOut
            The cross-validated probabilities, error rate and log-loss.

        References
        ----------
        Vehtari, Gelman and Gabry (2017). Practical Bayesian model evaluation using leave-one-out cross-validation
        and WAIC. Statistics and Computing 27, 1413-1432.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA, Jeffreys
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(Jeffreys()).fit(X, y)
        >>> model.loo(X, y).error
        0.02
        """
        fit = self._reportable_fit
        return evaluation.loo.leave_one_out(
            fit, *evaluation.held_out.read_training_rows(fit, X, y, sample_weight, groups)
        )

    @progress_bar("Estimating the error")
    def error_rate(
        self,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        kind: str = "summary",
        ci_prob: float | None = None,
        ci_kind: str | None = None,
    ) -> pd.DataFrame | xr.DataArray:
        """Estimate the classifier's error rate on new rows.

        With `X` and `y`, the estimate is the observed error of `loo`. If `priors` fixes the class probabilities, each
        class's error is weighted by its probability. The interval comes from a beta posterior for each class's error.

        Parameters
        ----------
        X, y, sample_weight : optional
            The training data, for `loo`. If omitted, the full fitting procedure is cross-validated on Gaussian rows
            simulated to match the training statistics. That raises ValueError if the training data had duplicates,
            near-duplicates or significantly non-Gaussian columns.
        groups : array-like of shape (n_samples,), optional
            The group of each row, as in `fit`. Each group is held out as a unit and is one observation in intervals.
        kind : {"summary", "draws"}, default "summary"
            Whether to return a summary table or the posterior draws.
        ci_prob : float, optional
            The probability mass of the intervals. Defaults to the value in ArviZ's `rcParams`, 0.89.
        ci_kind : {"eti", "hdi"}, optional
            Equal-tailed or highest-density intervals. Defaults to the value in ArviZ's `rcParams`, "eti".

        Returns
        -------
        DataFrame or xarray.DataArray
            The summary has one row, which is labeled with the estimation method, and the columns `estimate`, `lower`
            and `upper`. With `X` and `y`, the columns `misclassified` and `rows` hold the counts. The draws have the
            dimensions (chain, draw, basis), where `basis` is the estimation method.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA, Jeffreys
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(Jeffreys()).fit(X, y)
        >>> model.error_rate(X, y)["estimate"].lt(0.1).to_dict()
        {'leave-one-out': True}
        """
        as_draws = scoring.intervals.is_draws_kind(kind)
        interval = scoring.intervals.Interval.from_arguments(ci_prob, ci_kind)
        training = self._read_training_data(X, y, sample_weight, groups)
        rows = None if training is None else training[1]
        if as_draws:
            return reports.error_rate.draw_error_rate(self._reportable_fit, rows)
        return reports.error_rate.tabulate_error_rate(self._reportable_fit, rows, interval)

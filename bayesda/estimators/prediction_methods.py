"""Methods that score new rows, shared by all estimators."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from bayesda import reports, scoring
from bayesda.estimators.base import Classifier
from bayesda.tables.labels import read_groups
from bayesda.tables.table import Table, read_table

if TYPE_CHECKING:
    import xarray as xr


class PredictionMethods(Classifier):
    """Scores, intervals and decisions. X is as for `predict_proba`, but in memory."""

    def _read_table(self, X: Any) -> Table:
        return read_table(self._validate_array_width(X), self._fit.columns)

    def predict_table(
        self,
        X: Any,
        *,
        groups: Any = None,
        pos_label: Any = None,
        priors: Any = None,
        min_typicality: float | None = None,
        ci_prob: float | None = None,
        ci_kind: str | None = None,
    ) -> pd.DataFrame:
        """Tabulate each specimen's predicted class, with its probability, an interval and its typicality.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to classify.
        groups : array-like of shape (n_samples,), optional
            The specimen of each row. The replicates of a specimen are pooled into one row of the result. By default,
            each row is a specimen.
        pos_label : label or list of labels, optional
            The positive class or classes. The table then gives their total probability, whichever class is the most
            probable, and the largest typicality of any class. It has no `predicted` column: use `decide` to apply a
            threshold.
        priors : mapping, sequence, "equal" or float, optional
            Prior class probabilities to use instead of `priors_`. They are given by label or in the order of
            `classes_`. A single number is the prevalence of `pos_label`.
        min_typicality : float, optional
            If a specimen's typicality is below this value for every class, all its columns but `typicality` are
            missing. These are the specimens that `decide` leaves unassigned.
        ci_prob : float, optional
            The probability mass of the intervals. Defaults to the value in ArviZ's `rcParams`, 0.89.
        ci_kind : {"eti", "hdi"}, optional
            Equal-tailed or highest-density intervals. Defaults to the value in ArviZ's `rcParams`, "eti".

        Returns
        -------
        DataFrame
            The index is that of `X`, or the groups in order of first appearance. The columns are the `predicted` class,
            its `probability`, the `lower` and `upper` bound of that probability, and the `typicality` of the specimen
            for that class. A `PyMCClassifier` has no typicality, and omits that column.

        Notes
        -----
        The probabilities assume that the specimen belongs to one of the classes. A low typicality is evidence that it
        does not belong to the predicted class, however high its probability is.

        The replicates of a specimen count as one observation, so repeating a measurement does not increase the
        probability. Their probabilities and typicalities are pooled by geometric means, in which each replicate is
        weighted by its number of observed features.

        The probability is a posterior mean. Near 1 its posterior is skewed, and the mean can lie below `lower`.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA, Jeffreys
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(Jeffreys()).fit(X, y)
        >>> table = model.predict_table(X[[0, 1, 100]], groups=["a", "a", "b"])
        >>> table["predicted"].to_dict(), table.columns.tolist()
        ({'a': 0, 'b': 2}, ['predicted', 'probability', 'lower', 'upper', 'typicality'])
        """
        interval = scoring.intervals.Interval.from_arguments(ci_prob, ci_kind)
        return scoring.prediction_table.tabulate_predictions(
            self._fit,
            self._read_table(X),
            interval,
            groups=groups,
            pos_label=pos_label,
            priors=priors,
            min_typicality=min_typicality,
        )

    def predict_interval(
        self, X: Any, ci_prob: float | None = None, ci_kind: str | None = None, *, priors: Any = None
    ) -> xr.DataArray:
        """Return credible intervals for each class probability, assuming that the model is correctly specified.

        The intervals show the uncertainty that comes from estimating the parameters. They describe the posterior given
        the training data and the row itself, and the mean of that posterior is `predict_proba`.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to score.
        ci_prob : float, optional
            The probability mass of the intervals. Defaults to the value in ArviZ's `rcParams`, 0.89.
        ci_kind : {"eti", "hdi"}, optional
            Equal-tailed or highest-density intervals. Defaults to the value in ArviZ's `rcParams`, "eti".
        priors : mapping, sequence or "equal", optional
            Prior class probabilities to use instead of `priors_`. They are given by label or in the order of
            `classes_`, and are treated as known constants.

        Returns
        -------
        DataArray
            The lower and upper bounds, with the dimensions `obs`, `label` and `ci_bound`. The labels are in the order
            of `classes_`.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(random_state=0).fit(X, y)
        >>> lower, upper = model.predict_interval(X[[70]]).sel(obs=0, label=1).values
        >>> bool(lower < model.predict_proba(X[[70]])[0, 1] < upper)
        True
        """
        interval = scoring.intervals.Interval.from_arguments(ci_prob, ci_kind)
        return scoring.discriminant_scores.compute_probability_interval(
            self._fit.replace_priors(priors), self._read_table(X), interval
        )

    def discriminant_scores(self, X: Any, kind: str = "predictive") -> xr.DataArray:
        """Return each row's discriminant score for each class, on the scale of the classical discriminant functions.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to score.
        kind : {"predictive", "draws", "plugin"}, default "predictive"
            The kind of score:

            - "predictive" is the log of the prior probability times the posterior predictive density, without the term
              that is common to all classes. For a sampled posterior, the coordinate `mcse` is its Monte Carlo error.
            - "draws" is the discriminant function at each posterior draw.
            - "plugin" is the discriminant function at the sample means, proportions and unbiased covariances.

        Returns
        -------
        DataArray
            The scores, with the dimensions `obs` and `label`. For "draws", `chain` and `draw` precede them.

        Notes
        -----
        For class k with mean ``mu_k`` and prior probability ``pi_k``, the discriminant functions are::

            LDA:  x' Sigma^-1 mu_k - mu_k' Sigma^-1 mu_k / 2 + log pi_k
            QDA:  -(x - mu_k)' Sigma_k^-1 (x - mu_k) / 2 - log|Sigma_k| / 2 + log pi_k

        BayesianRDA has no single density, so its scores are log probabilities. With `StudentT`, and in a
        `PyMCClassifier`, a score is the log joint density of the row and the class. `StudentT` omits the same constant
        as QDA, and its "plugin" scores are those of the Gaussian rule.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(random_state=0).fit(X, y)
        >>> model.discriminant_scores(X[:1], "plugin").values.round(1).tolist()
        [[89.8, 40.5, -5.9]]
        """
        return scoring.discriminant_scores.compute_discriminant_scores(self._fit, self._read_table(X), kind)

    def decide(
        self,
        X: Any,
        *,
        groups: Any = None,
        threshold: float | None = None,
        pos_label: Any = None,
        costs: Any = None,
        priors: Any = None,
        abstain_cost: float | None = None,
        min_typicality: float | None = None,
    ) -> pd.Series:
        """Assign each row to a class by a threshold or by costs, or leave it unassigned.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to classify.
        groups : array-like of shape (n_samples,), optional
            The specimen of each row. The replicates of a specimen are pooled as in `predict_table`, and get one
            decision.
        threshold : float, optional
            A row is assigned to `pos_label` if its probability of that class exceeds this value, and otherwise to the
            most probable other class. The default is 0.5 if `pos_label` is passed.
        pos_label : label or list of labels, optional
            The positive class. For a list, the threshold applies to the sum of the probabilities, and a positive row is
            assigned to the most probable class in the list. For `abstain_cost`, only a false positive or a false
            negative is then an error.
        costs : mapping, DataFrame or matrix, optional
            The misclassification costs. Each row is assigned to the class with the lowest expected cost. A mapping has
            the form ``{(true, predicted): cost}``, and any other error costs 1. A DataFrame or matrix has the true
            classes in rows.
        priors : mapping, sequence, "equal" or float, optional
            Prior class probabilities to use instead of `priors_`. They are given by label or in the order of
            `classes_`. A single number is the prevalence of `pos_label`.
        abstain_cost : float, optional
            A row is left unassigned if the expected cost of assigning it is higher than this value. An error costs 1 by
            default, so 0.1 leaves a row unassigned unless one class has a probability of at least 0.9.
        min_typicality : float, optional
            A row is left unassigned if its `typicality` is below this value for every class. A value of 0.01 wrongly
            rejects about 1% of the members of a class, or fewer. A `PyMCClassifier` does not support it.

        Returns
        -------
        Series
            The assigned classes as a categorical, with a missing value for each unassigned row. The index is that of
            `X`, or the groups in order of first appearance.

        Notes
        -----
        Passing `min_typicality` does not show that a row belongs to a known class. With few training rows the test has
        little power, so many rows from other populations pass it.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(random_state=0).fit(X, y)
        >>> model.decide(X[[0, 70]], abstain_cost=0.1).isna().tolist()
        [False, True]
        """
        return scoring.decisions.decide(
            self._fit,
            self._read_table(X),
            groups=groups,
            threshold=threshold,
            pos_label=pos_label,
            costs=costs,
            priors=priors,
            abstain_cost=abstain_cost,
            min_typicality=min_typicality,
        )

    def class_shares(
        self,
        X: Any,
        *,
        groups: Any = None,
        kind: str = "summary",
        ci_prob: float | None = None,
        ci_kind: str | None = None,
    ) -> pd.DataFrame | xr.DataArray:
        """Estimate the class proportions of the population from which the unlabeled rows were sampled.

        This assumes that every row belongs to a known class and that the class-conditional distributions are the same
        as in training. The interval accounts for both the sampling of the rows and the uncertainty of the classifier.
        A `DataWarning` is issued if significantly many rows are atypical of every class; see `typicality`.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The unlabeled rows.
        groups : array-like of shape (n_samples,), optional
            Each row's subject. The proportions then refer to subjects instead of rows.
        kind : {"summary", "draws"}, default "summary"
            Whether to return a summary table or the posterior draws.
        ci_prob : float, optional
            The probability mass of the intervals. Defaults to the value in ArviZ's `rcParams`, 0.89.
        ci_kind : {"eti", "hdi"}, optional
            Equal-tailed or highest-density intervals. Defaults to the value in ArviZ's `rcParams`, "eti".

        Returns
        -------
        DataFrame or DataArray
            The summary has one row for each class, with `estimate`, `lower` and `upper`. `lower` is 0 for a class that
            may be absent. Pass the estimates as `priors` to `predict_proba` to classify rows from that population. The
            draws have the dimensions `chain`, `draw` and `label`.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA, Jeffreys
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(Jeffreys()).fit(X[::2], y[::2])
        >>> model.class_shares(X[1:71:2])["estimate"].round(1).to_dict()
        {0: 0.7, 1: 0.3, 2: 0.0}
        """
        as_draws = scoring.intervals.is_draws_kind(kind)
        interval = scoring.intervals.Interval.from_arguments(ci_prob, ci_kind)
        table = self._read_table(X)
        draws = reports.prevalence.draw_prevalence(self._fit, table, read_groups(groups, table))
        if as_draws:
            return scoring.discriminant_scores.ScoreDraws(draws)
        proportions, fit = reports.prevalence.tabulate_prevalence(draws, interval), self._fit
        labels = fit.classes.build_categorical(fit.labels, fit.class_order)
        return proportions.reindex(pd.CategoricalIndex(labels, name="label")) if labels.ordered else proportions

    def log_likelihood_ratio(self, X: Any, a: Any, b: Any, *, groups: Any = None) -> pd.DataFrame:
        """Return each row's log likelihood ratio of class `a` against class `b`.

        This is the natural logarithm of the ratio of the two predictive densities. It measures the evidence in the row,
        and does not depend on the prior class probabilities. Divide it by ``np.log(10)`` for the base-10 logarithm.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to score.
        a, b : label or list of labels
            The classes to compare. A list is a mixture of its classes, in their training proportions, even if the
            estimator has `priors`.
        groups : array-like of shape (n_samples,), optional
            The specimen of each row. The replicates of a specimen are pooled as in `predict_table`, and get one ratio.

        Returns
        -------
        DataFrame
            The columns are `log_ratio` and its Monte Carlo standard error, `mcse`. The index is that of `X`, or the
            groups in order of first appearance.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA, Jeffreys
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(Jeffreys()).fit(X, y)
        >>> model.log_likelihood_ratio(X[:1], 0, [1, 2]).round().to_numpy().tolist()
        [[38.0, 0.0]]
        """
        return scoring.decisions.compute_log_likelihood_ratio(self._fit, self._read_table(X), a, b, groups)

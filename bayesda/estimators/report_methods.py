"""Report methods shared by LDA, QDA and RDA."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from bayesda import evaluation, reports, scoring
from bayesda.estimators.gaussian_methods import GaussianClassMethods
from bayesda.utils.progress import progress_bar

if TYPE_CHECKING:
    import xarray as xr


class DiscriminantAnalysis(GaussianClassMethods):
    """The base class of BayesianLDA, BayesianQDA and BayesianRDA."""

    @progress_bar("Generating posterior draws")
    def inference_data(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> xr.DataTree:
        """Return the posterior draws together with the data-dependent groups that ArviZ's model checks require.

        The result extends `idata_` for use with `arviz.loo`, `arviz.psense_summary` and the predictive plots.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            The training labels.
        sample_weight : array-like of shape (n_samples,), optional
            The weights that were passed to `fit`.
        groups : array-like of shape (n_samples,), optional
            The group of each row, as in `fit`.

        Returns
        -------
        xarray.DataTree
            The variable `y` holds indices into `classes_`. The log likelihood is that of the features and the label
            jointly, multiplied by the row's weight. With `groups`, it is summed within each group, in order of first
            appearance. The draws are thinned if the data are large.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(random_state=0).fit(X, y)
        >>> model.inference_data(X, y).log_likelihood["y"].shape
        (4, 1000, 150)
        """
        training = evaluation.held_out.read_training_rows(self._fit, X, y, sample_weight, groups)
        return reports.to_arviz.build_inference_tree(self._fit, *training)

    def separation(
        self, *, kind: str = "summary", ci_prob: float | None = None, ci_kind: str | None = None
    ) -> pd.DataFrame | xr.DataArray:
        """Estimate the Mahalanobis distance between the means of each pair of classes.

        The distance is measured with the pooled within-class covariance matrix. The sample distance is biased upward,
        so the estimate is the posterior mean of the true distance given the sample distance, under a flat prior. It
        does not depend on the priors of the model, and its draws are independent from pair to pair.

        Parameters
        ----------
        kind : {"summary", "draws"}, default "summary"
            Whether to return a summary table or the posterior draws.
        ci_prob : float, optional
            The probability mass of the intervals. Defaults to the value in ArviZ's `rcParams`, 0.89.
        ci_kind : {"eti", "hdi"}, optional
            Equal-tailed or highest-density intervals. Defaults to the value in ArviZ's `rcParams`, "eti".

        Returns
        -------
        pandas.DataFrame or xarray.DataArray
            The table has one row per pair of classes, and the columns `estimate`, `lower`, `upper` and `plugin`, which
            is the sample distance. `lower` is 0 if the data are consistent with a distance of 0. If the pooled
            covariance matrix is singular, as with fewer rows than features, only `lower` is estimated. With
            ``kind="draws"``, the result has the dimensions (chain, draw, pair).

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(random_state=0).fit(X, y)
        >>> model.separation()["plugin"].round(1).to_dict()
        {'0 vs 1': 9.5, '0 vs 2': 13.4, '1 vs 2': 4.1}
        """
        if scoring.intervals.is_draws_kind(kind):
            return reports.separation.draw_distances(self._reportable_fit)
        interval = scoring.intervals.Interval.from_arguments(ci_prob, ci_kind)
        return reports.separation.tabulate_separation(self._reportable_fit, interval)

    @progress_bar("Finding canonical variates")
    def canonical_variates(
        self, *, kind: str = "summary", ci_prob: float | None = None, ci_kind: str | None = None
    ) -> xr.Dataset:
        """Estimate the canonical variates, and test along how many of them the class means differ.

        The canonical variates are the linear combinations of the features that best separate the class means. With at
        least two rows per feature, they are tested by Wilks' lambda. With fewer, the sample canonical correlations are
        near 1 even for noise, so they are cross-validated on Gaussian rows that are simulated with the training means
        and covariances. Between one and two rows per feature, the p-value combines both tests.

        Parameters
        ----------
        kind : {"summary", "draws"}, default "summary"
            Whether to return a summary table or the posterior draws.
        ci_prob : float, optional
            The probability mass of the intervals. Defaults to the value in ArviZ's `rcParams`, 0.89.
        ci_kind : {"eti", "hdi"}, optional
            Equal-tailed or highest-density intervals. Defaults to the value in ArviZ's `rcParams`, "eti".

        Returns
        -------
        xarray.Dataset
            The dimensions are (feature, component, statistic), and the variables are:

            - `correlation`, `wilks_lambda`, `p_value`: the canonical correlation and test of each variate.
            - `supported`: whether the variate and all earlier ones are significant at the 5% level. The attribute
              `n_dimensions` counts these variates.
            - `explained`: each variate's fraction of the between-class variance.
            - `scalings`: the coefficients in the units of `X`.
            - `standardized`: the coefficients per within-class standard deviation.
            - `structure`: the within-class correlations between the features and the variates.

            The last three are NaN for a variate that is not supported. With ``kind="draws"``, the result has only the
            last four variables, with the dimensions chain and draw in place of statistic.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA, Jeffreys
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(Jeffreys()).fit(X, y)
        >>> variates = model.canonical_variates()
        >>> variates.n_dimensions, variates["correlation"].values.round(3).tolist()
        (2, [0.985, 0.471])
        """
        interval = (
            None
            if scoring.intervals.is_draws_kind(kind)
            else scoring.intervals.Interval.from_arguments(ci_prob, ci_kind)
        )
        fit = self._reportable_fit
        _ = fit.posterior.draws  # raise any TooManyDrawsError before running the tests
        return reports.canonical_variates.compute_canonical_variates(
            fit, reports.dimensionality.compute_dimension_table(fit), interval
        )

    @progress_bar("Summarizing")
    def summary(
        self,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        ci_prob: float | None = None,
        ci_kind: str | None = None,
    ) -> reports.summary.Summary:
        """Report the class means, their separation, the error rate, the discriminant weights and any cautions.

        The cautions cover non-normality, unequal covariances under LDA, clusters within a class, nearly collinear
        features, missing values that depend on the class, replicates, and labels that may be typing errors. Each
        statistical test has a significance level of 0.001, corrected for the number of columns and classes. The tests
        are listed with their statistics and p-values, as is a test of equal class means for each feature.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features), optional
            The training rows, which the model does not store. With them, the error rate is cross-validated on the real
            rows, and the classes are tested for clusters. Without them, the error rate assumes Gaussian classes, and is
            omitted if that assumption failed during fitting.
        y : array-like of shape (n_samples,), optional
            The training labels. Required if `X` is passed.
        sample_weight : array-like of shape (n_samples,), optional
            The weights that were passed to `fit`.
        groups : array-like of shape (n_samples,), optional
            The group of each row, as in `fit`. Each group is held out as a unit and is one observation in intervals.
        ci_prob : float, optional
            The probability mass of the intervals. Defaults to the value in ArviZ's `rcParams`, 0.89.
        ci_kind : {"eti", "hdi"}, optional
            Equal-tailed or highest-density intervals. Defaults to the value in ArviZ's `rcParams`, "eti".

        Returns
        -------
        Summary
            The report. Print it to read it; its attributes hold the tables.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA, Jeffreys
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(Jeffreys()).fit(X, y)
        >>> model.summary(X, y).title
        'BayesianLDA: 3 classes, 4 features, 150 rows'
        """
        training = self._read_training_data(X, y, sample_weight, groups)
        interval = scoring.intervals.Interval.from_arguments(ci_prob, ci_kind)
        return reports.summary.build_summary(self._reportable_fit, f"Bayesian{self._kind.upper()}", training, interval)

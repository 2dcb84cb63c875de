"""Methods of LDA, QDA and RDA that rely on a mean and a covariance per class."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from bayesda import reports, scoring
from bayesda.estimators.held_out_methods import HeldOutMethods
from bayesda.estimators.state import FittedState
from bayesda.inference.entry_points import fit_table
from bayesda.latent.class_statistics import ClassStatistics, make_class_statistics
from bayesda.utils.arrays import Array

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class GaussianClassMethods(ClassNamePrefixFeaturesOutMixin, TransformerMixin, HeldOutMethods):
    """Fitting, the fitted attributes, typicality, explanations and the canonical scores."""

    # Request `groups` by default under metadata routing, as scikit-learn's group splitters do.
    __metadata_request__fit: ClassVar = {"groups": True}

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model to labeled rows. If fitting fails, any previous fit is left unchanged.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The training rows, as a NumPy, pandas, polars, xarray or Dask object, or as lists. Rows with missing values
            are used, on the assumption that the values are missing at random. Text, categorical and boolean columns are
            categorical features. Empty, constant and exactly redundant columns are dropped, with a warning.
        y : array-like of shape (n_samples,)
            The class of each row.
        sample_weight : array-like of shape (n_samples,), optional
            Integer weights count rows, so a weight of 3 equals three duplicate rows. If any weight is not an integer,
            the weights are relative: their scale is ignored, and a class counts as its effective sample size.
        groups : array-like of shape (n_samples,), optional
            The subject, specimen or batch of each row, for data with replicates. Rows are downweighted according to the
            within-group correlation, to a minimum of one effective row per group. With `groups`, weights cannot
            increase the sample size: weights that average above 1 are rescaled to a mean of 1. X must be in memory.

        Returns
        -------
        self
            The fitted estimator.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(random_state=0).fit(X, y)
        >>> model.classes_.tolist()
        [0, 1, 2]
        """
        self._fitted = FittedState.from_fit(fit_table(self._build_config(), X, y, sample_weight, groups))
        return self

    @property
    def coded_features_(self) -> list[str]:
        """The feature names after coding, which name the columns of `means_` and related arrays.

        A categorical feature with more than two levels has one indicator column per level, as in "color[red]".
        """
        return list(self._state.columns.coded_names)

    @property
    def dropped_features_(self) -> list[str]:
        """The columns that the fit ignored: those that were empty, constant or linear combinations of others."""
        return self._fit.dropped_names

    @property
    def means_(self) -> Array:
        """The posterior mean of each class's mean, with one row per class and one column per coded feature."""
        return reports.parameters.compute_class_means(self._fit)

    @property
    def covariance_(self) -> Array:
        """The posterior mean of the covariance matrix: one matrix for LDA, and otherwise one per class."""
        return reports.parameters.compute_class_covariances(self._fit)

    @property
    def statistics_(self) -> ClassStatistics:
        """The count, mean and scatter matrix of each class. The training rows themselves are not stored."""
        if (statistics := self._state.finalized_statistics) is None:
            raise AttributeError("The model has no statistics_, because X and y were not passed to from_posterior.")
        return make_class_statistics(statistics, self._state.classes.declared_order, self._state.weight_sums)

    def typicality(self, X: Any) -> xr.DataArray:
        """Return how typical each row is of each class.

        The typicality is the probability that a new member of the class lies farther from the class mean than the row
        does. It is approximately uniform between 0 and 1 for members of the class, so a low value for every class
        suggests that the row belongs to none of them. A high value does not prove membership, especially if the class
        has few training rows.

        BayesianRDA calibrates the typicality on held-out training rows. BayesianLDA and BayesianQDA do so too, unless
        at least 100 such rows are consistent with the model's theoretical distribution. For the classical typicality
        of Gaussian classes, which uses the F distribution, fit with `Jeffreys()`.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The input rows.

        Returns
        -------
        xarray.DataArray
            The typicalities, with the dimensions (obs, label).

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(random_state=0).fit(X, y)
        >>> (model.typicality([X[0], [9, 1, 1, 9]]).max("label") < 0.01).values.tolist()
        [False, True]
        """
        return scoring.discriminant_scores.compute_typicality(self._fit, self._read_table(X))

    def explain(self, X: Any, a: Any, b: Any, *, kind: str = "summary") -> pd.DataFrame | xr.DataArray:
        """Decompose each row's log odds of class `a` against class `b` into feature contributions.

        A feature's contribution is its Shapley value: the change in log odds from observing it, averaged over the
        orders in which the features could be observed. Redundant features therefore split their contribution. A missing
        value contributes 0, unless BayesianRDA found its missingness informative. With 40 or more features, the
        contributions are Aumann-Shapley values, which introduce all features gradually and simultaneously. Between 32
        and 40 features, they are a weighted average of the two kinds.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The input rows.
        a, b : label
            Positive contributions favor `a`, and negative contributions favor `b`.
        kind : {"summary", "draws"}, default "summary"
            Whether to return the contributions, or 50 draws per chain that show their uncertainty.

        Returns
        -------
        pandas.DataFrame or xarray.DataArray
            The table has one column per feature, and a column `prior` for the log prior odds. The columns sum to the
            log odds from `predict_proba`. An input feature named "prior" is renamed to "prior (feature)". With
            ``kind="draws"``, the result has the dimensions (chain, draw, obs, feature).

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA, Jeffreys
        >>> X, y = load_iris(return_X_y=True, as_frame=True)
        >>> model = BayesianLDA(Jeffreys()).fit(X, y)
        >>> model.explain(X[100:101], 2, 1).idxmax(axis=1).to_dict()
        {100: 'petal width (cm)'}
        """
        as_draws = scoring.intervals.is_draws_kind(kind)
        explain = scoring.explanation.draw_explanations if as_draws else scoring.explanation.explain
        return explain(self._fit, self._read_table(X), a, b)

    def transform(self, X: Any) -> Array:
        """Return the scores on the canonical variates, which have unit within-class variance.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The input rows.

        Returns
        -------
        ndarray of shape (n_samples, n_components)
            The discriminant scores, centered on the mean of the classes.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(random_state=0).fit(X, y)
        >>> model.transform(X).shape
        (150, 2)
        """
        return scoring.probabilities.map_blocks(self._fit, self._read_table(X), self._state.projection.apply)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the output columns of `transform`.

        Parameters
        ----------
        input_features : array-like, optional
            The column labels of X, of any type. They are only validated against the training column names.

        Returns
        -------
        ndarray of str
            One name for each canonical variate.

        Examples
        --------
        >>> from bayesda import BayesianLDA, Jeffreys
        >>> BayesianLDA(Jeffreys()).fit([[1], [3], [10], [14]], [0, 0, 1, 1]).get_feature_names_out().tolist()
        ['bayesianlda0']
        """
        return super().get_feature_names_out(None if input_features is None else list(map(str, input_features)))

    @property
    def scalings_(self) -> Array:
        """The coefficients of the canonical variates in the units of `X`, with one column per variate."""
        space = self._fit.space
        return self._fit.expand_columns(space.to_features(self._state.projection.directions) / space.scale).T

    @property
    def explained_variance_ratio_(self) -> Array:
        """Each canonical variate's fraction of the between-class variance."""
        return np.array(self._state.projection.explained_ratio)

    @property
    def _n_features_out(self) -> int:
        return self._fit.n_components

"""The base classifier: parameter access, prediction, saving and the fitted state."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from numbers import Integral
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from bayesda import scoring
from bayesda.dataset.passes import open_source
from bayesda.estimators.nested_parameters import get_prior_params, set_prior_params
from bayesda.estimators.state import FittedState
from bayesda.inference.config import EstimatorKind, FitConfig
from bayesda.inference.fit import Fit
from bayesda.tables.containers import get_row_index, is_dask
from bayesda.tables.labels import drop_unlabeled_rows
from bayesda.tables.pairing import read_paired_column
from bayesda.utils.arrays import Array

if TYPE_CHECKING:
    import xarray as xr


class Classifier(ClassifierMixin, BaseEstimator):
    """The scikit-learn interface shared by all estimators."""

    _kind: ClassVar[EstimatorKind]
    _fitted: FittedState

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the constructor's arguments.

        Parameters
        ----------
        deep : bool, default True
            Whether to include the fields of the priors, under names such as `covariance_prior__eta`.

        Returns
        -------
        dict
            The value of each parameter, by name.

        Examples
        --------
        >>> from bayesda import LKJ, BayesianLDA
        >>> BayesianLDA(LKJ()).get_params()["covariance_prior__ridge"]
        0.01
        """
        params = super().get_params(deep=False)
        return params | get_prior_params(params) if deep else params

    def set_params(self, **params: Any) -> Self:
        """Set the constructor's arguments, or the fields of its priors.

        Parameters
        ----------
        **params
            Names as returned by `get_params`. Setting a field of a prior that is None creates the first allowed prior
            type that has the field.

        Returns
        -------
        self
            The estimator, with the new parameters.

        Examples
        --------
        >>> from bayesda import BayesianLDA
        >>> BayesianLDA().set_params(covariance_prior__eta=5).covariance_prior.eta
        5
        """
        super().set_params(**{name: value for name, value in params.items() if "__" not in name})
        nested_params = {name: value for name, value in params.items() if "__" in name}
        return super().set_params(**set_prior_params(self.get_params(deep=False), nested_params))

    def predict(self, X: Any, *, priors: Any = None) -> Array:
        """Return the most probable class of each row.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to classify, as for `predict_proba`.
        priors : mapping, sequence or "equal", optional
            Prior class probabilities to use instead of `priors_`. They are given by label or in the order of
            `classes_`.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predicted labels.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(random_state=0).fit(X, y)
        >>> model.predict(X[::50]).tolist()
        [0, 1, 2]
        """
        return scoring.probabilities.classify(
            self._fit.replace_priors(priors), "predict", self._validate_array_width(X)
        )

    def predict_proba(self, X: Any, *, priors: Any = None) -> Array:
        """Return the posterior predictive probability of each class, for each row.

        Classical discriminant analysis uses point estimates of the class means and covariances. These probabilities
        instead average each class density over the posterior distribution of its parameters. `summary` states any
        approximation that is used for this average.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to classify. Columns are matched by name if they have names. A row with a missing value, or with a
            category that was not in the training data, is classified from its other features. A Dask collection gives
            a lazy result.
        priors : mapping, sequence or "equal", optional
            Prior class probabilities to use instead of `priors_`. They are given by label or in the order of
            `classes_`.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, with the columns in the order of `classes_`.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA, Jeffreys
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(Jeffreys()).fit(X, y)
        >>> model.predict_proba(X[[70]]).round(1).tolist()
        [[0.0, 0.3, 0.7]]
        """
        return scoring.probabilities.classify(
            self._fit.replace_priors(priors), "predict_proba", self._validate_array_width(X)
        )

    def predict_log_proba(self, X: Any, *, priors: Any = None) -> Array:
        """Return the log of `predict_proba`, which is finite even where the probability underflows.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to classify, as for `predict_proba`.
        priors : mapping, sequence or "equal", optional
            Prior class probabilities to use instead of `priors_`. They are given by label or in the order of
            `classes_`.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The log probabilities, with the columns in the order of `classes_`.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA, Jeffreys
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(Jeffreys()).fit(X, y)
        >>> model.predict_log_proba(X[:1]).round().astype(int).tolist()
        [[0, -37, -61]]
        """
        return scoring.probabilities.classify(
            self._fit.replace_priors(priors), "predict_log_proba", self._validate_array_width(X)
        )

    def decision_function(self, X: Any, *, priors: Any = None) -> Array:
        """Return the log probabilities or, for two classes, the log odds of the second class.

        A class whose training rows all had weight 0 gets the log probability -36, so that scores can be averaged.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to classify, as for `predict_proba`.
        priors : mapping, sequence or "equal", optional
            Prior class probabilities to use instead of `priors_`. They are given by label or in the order of
            `classes_`.

        Returns
        -------
        ndarray of shape (n_samples, n_classes), or (n_samples,) for two classes
            The scores, in the order of `classes_`.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA, Jeffreys
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(Jeffreys()).fit(X, y)
        >>> model.decision_function(X).shape, model.fit(X, y == 2).decision_function(X).shape
        ((150, 3), (150,))
        """
        return scoring.probabilities.classify(
            self._fit.replace_priors(priors), "decision_function", self._validate_array_width(X)
        )

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy: the fraction of rows that `predict` classifies correctly.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to classify.
        y : array-like of shape (n_samples,)
            The true class of each row. Rows whose label is missing or blank are skipped, and a `DataWarning` gives
            their number.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row.

        Returns
        -------
        float
            The weighted fraction of labeled rows that are classified correctly.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA, Jeffreys
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(Jeffreys()).fit(X, y)
        >>> model.score(X, y)
        0.98
        """
        if is_dask(X):
            return scoring.probabilities.compute_accuracy(self._fit, open_source(X, y, sample_weight))
        X, y, sample_weight, _ = drop_unlabeled_rows(X, y, sample_weight, None)[0]
        row_index = get_row_index(X)
        y = read_paired_column(y, row_index, "y")
        return super().score(X, y, read_paired_column(sample_weight, row_index, "sample_weight"))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to a netCDF file, which `bayesda.load` restores and ArviZ can read.

        The file contains no code and no training rows. Loading a `PyMCClassifier` therefore requires its `build`
        function, and `save` warns if it will also require the training data.

        Parameters
        ----------
        path : str or path
            The file to write. An existing file is replaced only after the new file is completely written.

        Raises
        ------
        OSError
            If the file cannot be written. An existing file is left unchanged.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA, Jeffreys, load
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(Jeffreys()).fit(X, y)
        >>> model.save("iris.nc")
        >>> load("iris.nc").score(X, y)
        0.98
        """
        from bayesda.storage import netcdf, schema

        parameters = self.get_params(deep=False)
        parameters.pop("build", None)  # saved files contain no code
        # A generator's state has advanced since the fit, so store the seed drawn from it.
        if not isinstance(parameters.get("random_state"), Integral | None):
            parameters["random_state"] = self._fit.posterior.monte_carlo.seed
        netcdf.save(path, schema.SavedModel(self._kind, parameters, self._fit))

    @property
    def classes_(self) -> Array:
        """The sorted class labels."""
        return self._state.classes.labels

    @property
    def n_features_in_(self) -> int:
        """The number of input columns in the training data."""
        return len(self._state.columns.input_names)

    @property
    def feature_names_in_(self) -> Array:
        """The input column names, if any. Assign names to rename the columns, or None to match them by position."""
        if not self._state.columns.has_names:
            raise AttributeError("feature_names_in_ is not available, because the training columns had no names.")
        return np.array(self._state.columns.input_names, object)

    @feature_names_in_.setter
    def feature_names_in_(self, names: Collection[object] | None) -> None:
        fit = self._fit
        statistics = fit.statistics and fit.statistics.rename_columns(names)
        self._fitted = FittedState.from_fit(replace(fit, columns=fit.columns.rename(names), statistics=statistics))

    @property
    def priors_(self) -> Array:
        """The prior class probabilities: the values of `priors`, or else their estimates from the class sizes."""
        return self._fit.expand_classes(self._fit.pi, 0.0)

    @property
    def idata_(self) -> xr.DataTree:
        """The posterior draws, as an `xarray.DataTree` that ArviZ reads.

        The built-in models have the class means `mu`, the covariance `Sigma`, its standard deviations `sd` and
        correlations `corr`, and the class probabilities `pi`, in the units of `X`. A `PyMCClassifier` has the variables
        of its PyMC model.
        """
        return self._state.idata

    def _build_config(self) -> FitConfig:
        return FitConfig.from_parameters(self._kind, self.get_params(deep=False))

    @property
    def _state(self) -> FittedState:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self._fitted

    @property
    def _fit(self) -> Fit:
        """The fitted model. After `partial_fit`, the first access computes it from the stream."""
        return self._state.fit

    def _validate_array_width(self, X: Any) -> Any:
        """Return `X`, or raise scikit-learn's error for an array of the wrong width. `read_table` checks tables."""
        if isinstance(X, np.ndarray) and X.ndim == 2 and X.shape[1]:
            self._state.columns.validate_width(X.shape[1], type(self).__name__)
        return X

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.input_tags.categorical = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def __dir__(self) -> list[str]:
        # BaseEstimator.__dir__ evaluates every property, which would draw from the posterior.
        names = object.__dir__(self)
        if self.__sklearn_is_fitted__():
            return list(names)
        return [name for name in names if not isinstance(getattr(type(self), name, None), property)]

    def _get_fitted_attr_html(self, *args: Any, **kwargs: Any) -> Any:
        # scikit-learn's HTML display evaluates every property and has no public hook to prevent it.
        placeholder = BaseEstimator()
        if self.__sklearn_is_fitted__():
            vars(placeholder).update(classes_=self.classes_, n_features_in_=self.n_features_in_)
        return placeholder._get_fitted_attr_html(*args, **kwargs)

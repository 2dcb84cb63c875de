"""BayesianLDA and BayesianQDA."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from bayesda import reports, scoring
from bayesda.dataset.source import InMemorySource
from bayesda.estimators.report_methods import DiscriminantAnalysis
from bayesda.estimators.state import FittedState
from bayesda.inference.entry_points import add_batch, fit_statistics, resolve_model
from bayesda.inference.generative_model import GenerativeModel
from bayesda.latent.class_statistics import ClassStatistics
from bayesda.latent.training_data import TrainingData
from bayesda.priors.horseshoe import Horseshoe
from bayesda.priors.inverse_wishart import InverseWishart
from bayesda.priors.jeffreys import Jeffreys
from bayesda.priors.lkj import LKJ
from bayesda.priors.means import NormalMeans
from bayesda.priors.proportions import Dirichlet
from bayesda.priors.student_t import StudentT
from bayesda.tables.classes import Classes
from bayesda.tables.containers import is_dask
from bayesda.tables.labels import format_label_name
from bayesda.utils.arrays import Array
from bayesda.utils.precision import validate_float64
from bayesda.validation.assumptions import AssumptionViolations

if TYPE_CHECKING:
    import pymc as pm
    import xarray as xr

_DOCSTRING = """{summary}

Classical discriminant analysis treats the estimated means and covariances as if they were exact. This estimator
averages its predictions over their posterior distribution, so the probabilities allow for the size of the training
sample. The default priors adapt to the scale of the data, so the features need not be standardized.

Parameters
----------
covariance_prior : LKJ, InverseWishart or Jeffreys, optional
    The prior on the within-class covariance. `LKJ` needs sampling, and is limited to 200 features and 1 GB of posterior
    draws. The other two have a closed-form posterior. The default is `LKJ()`. It is `InverseWishart()` instead if there
    are more than 80 features, if there are more features than rows, or if there are few rows and two nearly equal
    columns.
mean_prior : Horseshoe or NormalMeans, optional
    The prior on the class means. The default is `Horseshoe()` with `LKJ`, and a closed-form approximation to it with
    `InverseWishart`.
proportion_prior : Dirichlet, optional
    The prior on the class probabilities, if `priors` does not fix them. The default is `Dirichlet(1)`, which is
    uniform.
likelihood : StudentT, optional
    The distribution of the features within a class. The default is multivariate normal. `StudentT()` has heavier tails,
    and so downweights outliers.
priors : mapping, sequence or "equal", optional
    Fixed prior class probabilities, as in scikit-learn. They are given by label or in the order of `classes_`. By
    default, they are estimated from the class sizes.
n_components : int, optional
    The number of canonical variates that `transform` returns. The default is all of them.
sampler : {{"auto", "nuts"}}, default "auto"
    How the posterior is computed. "auto" uses the closed form if there is one, and otherwise the built-in Hamiltonian
    Monte Carlo sampler. "nuts" samples the model of `to_pymc` with the No-U-Turn Sampler of nutpie, which is slower.
draws : int, optional
    The number of posterior draws per chain. The default is 1,000, or fewer for a large model. With the default, the
    sampler runs up to 16 times as long if the chains have not converged.
chains : int, default 4
    The number of independent Markov chains.
random_state : int or RandomState, optional
    The seed of the posterior draws. Pass an integer for a reproducible fit. Predictions from a fitted model are
    deterministic.

Attributes
----------
classes_ : ndarray of shape (n_classes,)
    The sorted class labels.
priors_ : ndarray of shape (n_classes,)
    The prior class probabilities: the values of `priors`, or else their estimates from the class sizes.
means_ : ndarray of shape (n_classes, n_coded_features)
    The posterior mean of each class's mean. The columns are named by `coded_features_`.
{attributes}
scalings_ : ndarray of shape (n_coded_features, n_components)
    The coefficients of the canonical variates, in the units of `X`.
explained_variance_ratio_ : ndarray of shape (n_components,)
    Each canonical variate's fraction of the between-class variance.
idata_ : xarray.DataTree
    The posterior draws in the units of `X`, in the format that ArviZ reads. The variables are the class means `mu`, the
    covariance `Sigma`, its standard deviations `sd` and correlations `corr`, and the class probabilities `pi`.
    `StudentT` adds its degrees of freedom `nu`, and `Horseshoe` adds its hyperparameters.
prior_ : dict
    The priors that the fit used, by argument name, with the estimated settings filled in.
statistics_ : ClassStatistics
    The count, mean and scatter matrix of each class.
n_features_in_ : int
    The number of columns in the training data.
feature_names_in_ : ndarray of shape (n_features,)
    The names of those columns. It is defined only if they had names.
dropped_features_ : list of str
    The columns that the fit ignored, because they were empty, constant or exact linear combinations of other columns.
coded_features_ : list of str
    The feature names after coding. A categorical feature with more than two levels has one indicator column per level,
    as in "color[red]".

References
----------
Geisser (1964). Posterior odds for multivariate normal classifications. Journal of the Royal Statistical
Society B 26, 69-76.

Examples
--------
>>> from sklearn.datasets import load_iris
>>> from bayesda import {name}
>>> X, y = load_iris(return_X_y=True)
>>> model = {name}(random_state=0).fit(X, y)
>>> model.predict(X[::50]).tolist(), model.covariance_.shape
([0, 1, 2], {shape})
"""


class _SingleModel(DiscriminantAnalysis):
    """The base of BayesianLDA and BayesianQDA: a single generative model with configurable priors.

    `fit` is inherited from `gaussian_methods.py`, and `predict_proba` from `base.py`.
    """

    def __init__(
        self,
        covariance_prior: LKJ | InverseWishart | Jeffreys | None = None,
        *,
        mean_prior: Horseshoe | NormalMeans | None = None,
        proportion_prior: Dirichlet | None = None,
        likelihood: StudentT | None = None,
        priors: Any = None,
        n_components: int | None = None,
        sampler: str = "auto",
        draws: int | None = None,
        chains: int = 4,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.covariance_prior = covariance_prior
        self.mean_prior = mean_prior
        self.proportion_prior = proportion_prior
        self.likelihood = likelihood
        self.priors = priors
        self.n_components = n_components
        self.sampler = sampler
        self.draws = draws
        self.chains = chains
        self.random_state = random_state

    def fit_statistics(self, statistics: ClassStatistics) -> Self:
        """Fit the model to the count, mean and covariance of each class, without the individual rows.

        Parameters
        ----------
        statistics : ClassStatistics
            The result of `ClassStatistics.from_data` or `ClassStatistics.from_summary`, or a sum of such results.

        Returns
        -------
        self
            The fitted estimator.

        Examples
        --------
        >>> from bayesda import BayesianLDA, ClassStatistics
        >>> table = ClassStatistics.from_summary({"men": 40, "women": 55}, [[178], [165]], [[49]])
        >>> BayesianLDA(random_state=0).fit_statistics(table).predict([[185], [160]]).tolist()
        ['men', 'women']
        """
        if not isinstance(statistics, ClassStatistics):
            raise TypeError(
                f"statistics must be a ClassStatistics; got a {type(statistics).__name__}. Create one with "
                "ClassStatistics.from_data or ClassStatistics.from_summary."
            )
        if self.likelihood is not None:
            raise ValueError(
                "fit_statistics does not support likelihood=StudentT(), which needs the individual rows. Use fit or "
                "partial_fit, or omit likelihood."
            )
        classes = Classes(statistics.labels, statistics.declared_order)
        fit = fit_statistics(
            self._build_config(), TrainingData(statistics), classes, AssumptionViolations(), statistics.weight_sums
        )
        self._fitted = FittedState.from_fit(fit)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch of rows to the model. The result equals that of one `fit` to all the batches so far.

        Only the class statistics of a batch are stored. With missing values or `StudentT`, the rows themselves are also
        kept, up to 500,000 values. The posterior is computed when it is first used, so the errors and warnings of
        fitting appear then.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows of this batch, as in `fit`.
        y : array-like of shape (n_samples,)
            The class of each row. A class may first appear in any batch.
        classes : array-like, optional
            All the class labels. Once they are given, any other label raises ValueError.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row, as in `fit`. Relative weights must be on the same scale in all batches.

        Returns
        -------
        self
            The fitted estimator.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA
        >>> X, y = load_iris(return_X_y=True)
        >>> BayesianLDA().partial_fit(X[:70], y[:70]).partial_fit(X[70:], y[70:]).statistics_.counts.tolist()
        [50.0, 50.0, 50.0]
        """
        config = self._build_config()
        previous_stream = self._state.stream if self.__sklearn_is_fitted__() else None
        if previous_stream is not None:
            if not is_dask(X) and getattr(X, "shape", (1,))[0] == 0:  # a filtered stream can have empty batches
                return self
            self._validate_array_width(X)
        self._fitted = FittedState.from_stream(config, add_batch(config, previous_stream, X, y, sample_weight, classes))
        return self

    def row_weights(self, X: Any, y: Any) -> pd.Series:
        """Return the weight that a `StudentT` likelihood gives each row, which identifies the outliers.

        The weight is about 1 for a typical row and near 0 for an outlier. It is the posterior mean of
        `(nu + p) / (nu + d^2)`, where nu is the degrees of freedom, p is the number of features, and d is the
        Mahalanobis distance of the row from its class mean. With Gaussian classes, all weights are 1.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The training rows, or any other labeled rows.
        y : array-like of shape (n_samples,)
            The class of each row.

        Returns
        -------
        Series
            The weight of each row, with the index of `X`.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA, StudentT
        >>> X, y = load_iris(return_X_y=True)
        >>> X[60, 0] += 3  # a data entry error
        >>> weights = BayesianLDA(likelihood=StudentT(), random_state=0).fit(X, y).row_weights(X, y)
        >>> weights[weights < 0.2].index.tolist()
        [60]
        """
        table, rows = self._fit.read_rows(self._validate_array_width(X), y)
        return scoring.discriminant_scores.compute_row_weights(self._fit, table, rows.codes)

    def to_pymc(self, X: Any = None, y: Any = None) -> pm.Model:
        """Build the PyMC model that defines the posterior distribution.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features), optional
            The rows that the PyMC model observes, as its variable `x`. If the estimator is fitted, the model has the
            priors of that fit. Otherwise, the priors are estimated from these rows. If `X` is omitted, the model is
            built on the class statistics of the fit, so its cost does not depend on the number of rows. That is not
            possible after a fit with missing values or `StudentT`.
        y : array-like of shape (n_samples,), optional
            The class of each row, which the model observes as its variable `y`. Required if `X` is passed.

        Returns
        -------
        pymc.Model
            A model whose free variables are named as in `idata_`, and are in the units of `X`. Its density includes the
            adjustments that `ridge`, `pooling` and `recenter` make to an `LKJ` prior, but its prior predictive draws
            omit them.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(random_state=0).fit(X, y)
        >>> [variable.name for variable in model.to_pymc().free_RVs]
        ['pi', 'Sigma', 'global_scale', 'strength', 'center', 'shift_scale', 'shift_variance', 'mu']
        """
        from bayesda.inference.pymc_model import build_model

        validate_float64()
        config = self._build_config()
        if X is None:
            statistics = self._fit.require_statistics()
            if statistics.missing is not None or self._fit.posterior.nu is not None:
                raise ValueError(
                    "This model was fitted with missing values or likelihood=StudentT(), so its PyMC model needs the "
                    "training rows. Call to_pymc(X, y)."
                )
            return build_model(GenerativeModel.from_fit(self._fit))
        if self.__sklearn_is_fitted__() and self._fit.matches_config(config):
            table, rows = self._fit.read_rows(self._validate_array_width(X), y)
            return build_model(GenerativeModel.from_fit(self._fit), rows, table.row_labels)
        source = InMemorySource.read(X, y)
        return build_model(*resolve_model(config, source, format_label_name(y)), source.table.row_labels)

    @property
    def prior_(self) -> dict[str, Any]:
        """The priors that the fit used, by argument name, with the estimated settings filled in.

        The values are in the units of `X`. Call `set_params(**model.prior_)` to use the same priors in later fits.
        """
        return reports.parameters.get_resolved_priors(self._fit)


class BayesianLDA(_SingleModel):
    __doc__ = _DOCSTRING.format(
        summary="Bayesian linear discriminant analysis: Gaussian classes that share one covariance matrix.",
        attributes="covariance_ : ndarray of shape (n_coded_features, n_coded_features)\n"
        "    The posterior mean of the within-class covariance matrix.\n"
        "coef_ : ndarray of shape (n_classes, n_coded_features)\n"
        "    The coefficients of each class's linear classification function, at the posterior means. With two\n"
        "    classes it has one row, for the log odds of the second class, as in scikit-learn.\n"
        "intercept_ : ndarray of shape (n_classes,)\n"
        "    The constant term for each row of `coef_`.",
        name="BayesianLDA",
        shape=(4, 4),
    )
    _kind = "lda"

    @property
    def coef_(self) -> Array:
        """The coefficients of each class's linear classification function, at the posterior means.

        There is one row per class. With two classes there is a single row, for the log odds of the second class. The
        columns are named by `coded_features_`, except that scikit-learn's feature selectors get one column for each
        column of `X`.
        """
        coef = reports.linear_rule.compute_linear_rule(self._fit).coef
        # SelectFromModel and RFE take column j of coef_ for column j of X. They read feature_importances_ only if there
        # is no coef_, and have no other hook, so they can be recognized only as the caller.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("sklearn.feature_selection"):
            return reports.linear_rule.aggregate_level_coefficients(coef, self._fit)
        return coef

    @property
    def intercept_(self) -> Array:
        """The constant term for each row of `coef_`."""
        return reports.linear_rule.compute_linear_rule(self._fit).intercept

    def log_odds(self, a: Any, b: Any) -> xr.Dataset:
        """Return posterior draws of the intercept and coefficients of the log odds of class `a` against class `b`.

        The log odds of a row x are `intercept + coef @ x`. This is Fisher's discriminant function plus the log prior
        odds, so the coefficients are on the scale of a logistic regression. With `StudentT`, the equation holds for a
        row of weight 1 (see `row_weights`), and a more distant row gives weaker evidence.

        Parameters
        ----------
        a, b : label
            Two different classes. Positive log odds favor `a`.

        Returns
        -------
        xarray.Dataset
            The variable `intercept` has the dimensions (chain, draw), and `coef` has (chain, draw, feature).
            `arviz.summary` tabulates their means and intervals.

        Examples
        --------
        >>> from sklearn.datasets import load_iris
        >>> from bayesda import BayesianLDA
        >>> X, y = load_iris(return_X_y=True)
        >>> model = BayesianLDA(random_state=0).fit(X, y)
        >>> bool((model.log_odds(2, 1)["coef"].sel(feature="x3") > 0).all())  # wider petals
        True
        """
        return reports.linear_rule.draw_log_odds(self._fit, a, b)


class BayesianQDA(_SingleModel):
    __doc__ = _DOCSTRING.format(
        summary="Bayesian quadratic discriminant analysis: Gaussian classes, each with its own covariance matrix.",
        attributes="covariance_ : ndarray of shape (n_classes, n_coded_features, n_coded_features)\n"
        "    The posterior mean of each class's covariance matrix.",
        name="BayesianQDA",
        shape=(3, 4, 4),
    )
    _kind = "qda"

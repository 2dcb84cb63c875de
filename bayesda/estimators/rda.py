"""BayesianRDA."""

from typing import Any

import numpy as np
import pandas as pd

from bayesda.estimators.report_methods import DiscriminantAnalysis


class BayesianRDA(DiscriminantAnalysis):
    """Bayesian regularized discriminant analysis: an average of models between LDA and QDA, intended for prediction.

    The models differ in how much they pool the class covariances, how much they shrink the correlations, whether they
    have heavy tails, and whether they transform skewed features. Their weights are chosen by cross-validation, which is
    called stacking, so there is nothing to tune. The estimator needs no sampling, accepts more features than rows, and
    replaces extreme outliers in the training data by the class median.

    Parameters
    ----------
    priors : mapping, sequence or "equal", optional
        Fixed prior class probabilities, as in scikit-learn. They are given by label or in the order of `classes_`. By
        default, they are estimated from the class sizes.
    n_components : int, optional
        The number of canonical variates that `transform` returns. The default is all of them.
    draws : int, optional
        The number of posterior draws in each of four chains. The draws are used for intervals and `idata_`, and are
        generated when they are first needed.
    random_state : int or RandomState, optional
        The seed of the posterior draws. With more than a few thousand rows, it also selects the subsample from which
        the weights of the models are estimated.

    Attributes
    ----------
    learned_ : DataFrame
        The settings of the averaged models, as weighted averages (`value`), each with its interpretation (`meaning`).
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    priors_ : ndarray of shape (n_classes,)
        The prior class probabilities: the values of `priors`, or else their estimates from the class sizes.
    means_ : ndarray of shape (n_classes, n_coded_features)
        The posterior mean of each class's mean. The columns are named by `coded_features_`.
    covariance_ : ndarray of shape (n_classes, n_coded_features, n_coded_features)
        The posterior mean of each class's covariance matrix.
    scalings_ : ndarray of shape (n_coded_features, n_components)
        The coefficients of the canonical variates, in the units of `X`.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        Each canonical variate's fraction of the between-class variance.
    idata_ : xarray.DataTree
        The posterior draws in the units of `X`, in the format that ArviZ reads. See Notes.
    statistics_ : ClassStatistics
        The count, mean and scatter matrix of each class, after any extreme outliers were replaced.
    n_features_in_ : int
        The number of columns in the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of those columns. It is defined only if they had names.
    dropped_features_ : list of str
        The columns that the fit ignored, because they were empty, constant or exact linear combinations of other
        columns.
    coded_features_ : list of str
        The feature names after coding. A categorical feature with more than two levels has one indicator column per
        level, as in "color[red]".

    Notes
    -----
    The averaged models are chosen to predict the labels, and may describe the classes poorly. `idata_`, `means_`,
    `covariance_` and the canonical variates therefore come from a separate posterior. It averages LDA and QDA by their
    posterior probabilities, with an inverse Wishart prior on the covariances and a flat prior on the means.

    References
    ----------
    Friedman (1989). Regularized discriminant analysis. Journal of the American Statistical Association 84, 165-175.

    Yao, Vehtari, Simpson and Gelman (2018). Using stacking to average Bayesian predictive distributions.
    Bayesian Analysis 13, 917-1007.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from bayesda import BayesianRDA
    >>> X, y = load_wine(return_X_y=True)
    >>> BayesianRDA().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.95
    True
    """

    _kind = "rda"

    def __init__(
        self,
        *,
        priors: Any = None,
        n_components: int | None = None,
        draws: int | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.priors = priors
        self.n_components = n_components
        self.draws = draws
        self.random_state = random_state

    @property
    def learned_(self) -> pd.DataFrame:
        """The weighted average (`value`) of each setting of the models, with its interpretation (`meaning`).

        The table has these rows:

        - `pooling` ranges from 0, for a separate covariance matrix per class, to 1, for a shared one.
        - `shrinkage` ranges from 0, for the sample correlations, to 1, for no correlations.
        - `heavy_tails` is the total weight of the heavy-tailed models.
        - `unskewed` is the total weight of the models that transform the features to reduce skewness.
        - `temperature` multiplies the log likelihoods, so a value below 1 makes the probabilities less extreme.
        """
        assert self._fit.ensemble is not None
        return self._fit.ensemble.average_hyperparameters().tabulate()

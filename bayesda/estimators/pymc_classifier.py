"""PyMCClassifier."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.utils import Tags

from bayesda.estimators.held_out_methods import HeldOutMethods
from bayesda.estimators.state import FittedState
from bayesda.utils.precision import validate_float64

if TYPE_CHECKING:
    import pymc as pm


class PyMCClassifier(HeldOutMethods):
    """A classifier whose model of the features and labels you write in PyMC.

    `fit` samples the posterior with the No-U-Turn Sampler of nutpie. To classify a row, the model's density of that row
    is evaluated under each label and averaged over the posterior. If the model does not observe the labels, class
    probabilities with a uniform Dirichlet prior are added to it.

    Parameters
    ----------
    build : callable
        A function `build(X, y)` that returns a PyMC model, which must hold its arguments in `pm.Data("X", X)` and
        `pm.Data("y", y)`. `X` is a NumPy array without missing values, in which a category is coded by its position
        among the sorted levels. `y` holds the position of each label in `classes_`. The rows must be independent given
        the free variables, and no free variable may have a value for each row.
    draws : int, default 1000
        The number of posterior draws per chain, after 1,000 warm-up iterations.
    chains : int, default 4
        The number of independent Markov chains.
    target_accept : float, default 0.8
        The acceptance rate to which the sampler adapts its step size, as in `pm.sample`. Increase it if the sampler
        reports divergent draws.
    random_state : int or RandomState, optional
        The seed of the posterior draws. Predictions from a fitted model are deterministic.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    priors_ : ndarray of shape (n_classes,)
        The estimated prior class probabilities.
    idata_ : xarray.DataTree
        The posterior draws of the free variables, and of the Deterministics that do not depend on the rows. If a
        dimension named `class`, `feature` or `feature_bis` has the coordinates 0, 1 and so on, they are replaced by the
        class labels or the column names.
    n_features_in_ : int
        The number of columns in the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of those columns. It is defined only if they had names.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> from bayesda import PyMCClassifier
    >>> def build(X, y):
    ...     with pm.Model() as model:
    ...         X, y = pm.Data("X", X), pm.Data("y", y)
    ...         pm.Categorical("label", pm.Dirichlet("pi", np.ones(2)), observed=y)
    ...         pm.Poisson("counts", pm.Gamma("rate", 2, 0.5, shape=(2, 3))[y], observed=X)
    ...     return model
    >>> X, y = [[0, 5, 2], [1, 7, 3], [6, 1, 2], [4, 0, 4]], ["owl", "owl", "wren", "wren"]
    >>> PyMCClassifier(build, random_state=0).fit(X, y).predict([[5, 2, 3]]).tolist()
    ['wren']
    """

    _kind = "pymc"

    def __init__(
        self,
        build: Callable[..., pm.Model],
        *,
        draws: int = 1000,
        chains: int = 4,
        target_accept: float = 0.8,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.build = build
        self.draws = draws
        self.chains = chains
        self.target_accept = target_accept
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Build the model, check that it can score new rows, and sample it.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The training rows, which must be in memory and have no missing values. No column is dropped.
        y : array-like of shape (n_samples,)
            The class of each row.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        ValueError
            If the model cannot score a row independently of the others. The message says what to change.

        Examples
        --------
        >>> import pymc as pm
        >>> from bayesda import PyMCClassifier
        >>> PyMCClassifier(lambda X, y: pm.Model()).fit([[0], [1]], ["a", "b"])  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: The model has no pm.Data named 'X', 'y', so it cannot score new rows...
        """
        from bayesda.custom_model.fitting import fit_custom_model

        self._fitted = FittedState.from_fit(fit_custom_model(self._build_config(), X, y))
        return self

    def to_pymc(self, X: Any, y: Any) -> pm.Model:
        """Return the PyMC model that `build` creates for these rows. The estimator need not be fitted.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows that the model observes. They are converted to numbers as in `fit`.
        y : array-like of shape (n_samples,)
            The class of each row.

        Returns
        -------
        pymc.Model
            A model with the same coordinates as `idata_`, so that `pm.sample_posterior_predictive` accepts `idata_`.

        Examples
        --------
        >>> import pymc as pm
        >>> from bayesda import PyMCClassifier
        >>> def build(X, y):
        ...     with pm.Model(coords={"class": range(2)}) as model:
        ...         X, y = pm.Data("X", X), pm.Data("y", y)
        ...         pm.Normal("x", pm.Normal("mu", dims="class")[y], observed=X[:, 0])
        ...     return model
        >>> PyMCClassifier(build).to_pymc([[0.5], [1.5]], ["owl", "wren"]).coords
        {'class': ('owl', 'wren')}
        """
        from bayesda.custom_model.fitting import build_model_from_rows, get_input_coding, read_training_rows

        validate_float64()
        build = self._build_config().build
        if not self.__sklearn_is_fitted__():
            rows, coding, classes, _ = read_training_rows(X, y)
            return build_model_from_rows(build, coding, classes.labels, rows)
        fit = self._fit
        rows = fit.read_rows(self._validate_array_width(X), y)[1]
        return build_model_from_rows(build, get_input_coding(fit), fit.labels, rows)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = False
        return tags

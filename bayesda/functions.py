"""The top-level functions that create, evaluate and compare estimators."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import pandas as pd
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from bayesda import evaluation, scoring
from bayesda.estimators.base import Classifier
from bayesda.estimators.imported import ImportedLDA, ImportedQDA
from bayesda.estimators.lda_qda import BayesianLDA, BayesianQDA
from bayesda.estimators.pymc_classifier import PyMCClassifier
from bayesda.estimators.rda import BayesianRDA
from bayesda.estimators.report_methods import DiscriminantAnalysis
from bayesda.estimators.state import FittedState
from bayesda.inference.fit import Fit
from bayesda.tables.labels import drop_unlabeled_rows

_ESTIMATORS: dict[str, type] = {"lda": BayesianLDA, "qda": BayesianQDA, "rda": BayesianRDA, "pymc": PyMCClassifier}
_IMPORTED_ESTIMATORS: dict[str, type] = {"lda": ImportedLDA, "qda": ImportedQDA}


def get_fit(model: Any) -> Fit:
    """Return the `Fit` of a bayesda estimator, or raise TypeError for any other object."""
    if not isinstance(model, Classifier):
        raise TypeError(
            f"model must be a bayesda estimator; got a {type(model).__name__}. For a Pipeline, pass pipeline[-1], "
            "with pipeline[:-1].transform(X) as X."
        )
    return model._fit


def _make_fitted_estimator(kind: str, parameters: dict[str, Any], fit: Fit) -> Any:
    model = _ESTIMATORS[kind](**parameters) if fit.can_refit else _IMPORTED_ESTIMATORS[kind]()
    model._fitted = FittedState.from_fit(fit)
    return model


def _get_or_compute_fit(model: Classifier, X: Any, y: Any, sample_weight: Any, groups: Any) -> Fit:
    """Return the fit of `model` or, if it is not fitted, the fit of a clone to the data."""
    if model.__sklearn_is_fitted__():
        return model._fit
    if isinstance(model, DiscriminantAnalysis):
        return get_fit(clone(model).fit(X, y, sample_weight, groups))
    if sample_weight is not None:
        raise ValueError(
            "A PyMCClassifier takes no sample_weight. Repeat the rows, or weight them in its build function."
        )
    return get_fit(clone(model).fit(X, y))


def evaluate(
    model: Any,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    loo: bool = False,
    kind: str = "predictive",
    threshold: float | None = None,
    pos_label: Any = None,
    priors: Any = None,
    ci_prob: float | None = None,
    ci_kind: str | None = None,
) -> evaluation.metrics.Evaluation:
    """Evaluate a classifier on labeled rows, with intervals that do not assume that the model is correct.

    Parameters
    ----------
    model : estimator
        A bayesda estimator, or any scikit-learn classifier or Pipeline. With ``loo=True`` it need not be fitted.
    X : array-like or DataFrame of shape (n_samples, n_features)
        The features of the rows to evaluate.
    y : array-like of shape (n_samples,)
        The true class of each row. Rows whose label is missing or blank are skipped, and a `DataWarning` and the
        printed report give their number.
    sample_weight : array-like of shape (n_samples,), optional
        The weight of each row. Integer weights are frequencies. Other weights are relative, and do not narrow the
        intervals.
    groups : array-like of shape (n_samples,), optional
        The subject or specimen of each row. Each group is held out as a unit, and counts once in the intervals.
    loo : bool, default False
        If True, `X` and `y` are the training data, and each row is scored by a fit that excludes it. The method is that
        of the model's `loo`, which often refits in ten folds, and the printed report names it. A classifier from
        another library, or a Pipeline with all its steps, is always refitted in ten folds.
    kind : {"predictive", "plugin"}, default "predictive"
        Whether to evaluate the posterior predictive probabilities, or the classical rule that uses the sample means and
        covariances.
    threshold : float, optional
        A row is classified as positive if its probability of `pos_label` exceeds this value. By default, each row is
        assigned to its most probable class. If `pos_label` is a list, the default is 0.5.
    pos_label : label or list of labels, optional
        The positive class. With two classes the default is the second: in the order of an ordered categorical `y`, and
        otherwise in sorted order. A list merges its classes into a positive class and the others into a negative one,
        and every result is then for those two. With a single label, the confusion matrix, the error rate and the
        log-loss distinguish all the classes.
    priors : float, mapping, sequence or "equal", optional
        The prevalence of the positive class in the population in which the classifier will be used, or the proportion
        of every class. A prevalence keeps the relative sizes that the positive classes have in `y`, and those of the
        negative classes. The predictive values, the calibration and all other rates are reweighted to that population.
        The model's probabilities, its decisions and the counts do not change. The default is the proportions in `y`,
        even if the model has `priors`.
    ci_prob : float, optional
        The probability mass of the intervals. Defaults to the value in ArviZ's `rcParams`, 0.89.
    ci_kind : {"eti", "hdi"}, optional
        Equal-tailed or highest-density intervals. Defaults to the value in ArviZ's `rcParams`, "eti".

    Returns
    -------
    Evaluation
        The confusion matrix, the performance measures, the ROC curve and the calibration table.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, Jeffreys, evaluate
    >>> X, y = load_iris(return_X_y=True)
    >>> model = BayesianLDA(Jeffreys()).fit(X, y)
    >>> evaluate(model, X, y, loo=True).metrics.loc["error"].round(3).to_dict()
    {'estimate': 0.02, 'lower': 0.007, 'upper': 0.046}
    """
    interval = scoring.intervals.Interval.from_arguments(ci_prob, ci_kind)
    if kind not in ("predictive", "plugin"):
        raise ValueError(f"kind must be 'predictive' or 'plugin'; got {kind!r}.")
    data, notes = drop_unlabeled_rows(X, y, sample_weight, groups)
    if isinstance(model, Classifier):
        fit = _get_or_compute_fit(model, *data) if loo else get_fit(model)
        labeled_scores = evaluation.labeled_scores.score_fit(fit, *data, loo=loo, plugin=kind == "plugin")
    else:
        evaluation.external_classifiers.validate_classifier(model)
        if kind == "plugin":
            raise ValueError(
                f"kind='plugin' is available only for a bayesda estimator; got a {type(model).__name__}. Omit kind."
            )
        final_step = model[-1] if isinstance(model, Pipeline) else model
        is_fitted_step = isinstance(final_step, Classifier) and final_step.__sklearn_is_fitted__()
        fitted_order = get_fit(final_step).classes.declared_order if is_fitted_step else None
        labeled_scores = evaluation.labeled_scores.score_classifier(model, *data, loo=loo, fitted_order=fitted_order)
    return labeled_scores.build_report(threshold, pos_label, priors, interval, notes)


def compare(
    models: Mapping[str, Any],
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    method: str = "stacking",
) -> pd.DataFrame:
    """Rank classifiers by the cross-validated log probability that they give to the true class.

    Parameters
    ----------
    models : mapping from name to estimator
        The models to compare: bayesda estimators, or any scikit-learn classifiers or Pipelines. They are scored as by
        `loo` or, if any is from another library, in the same ten folds, which can differ from those of `loo`. Such a
        model gets `X` unchanged, so it needs its own imputer and encoder. A fitted bayesda estimator must have been
        fitted to `X` and `y`. No model is modified.
    X : array-like or DataFrame of shape (n_samples, n_features)
        The features of the training rows.
    y : array-like of shape (n_samples,)
        The class of each row.
    sample_weight : array-like of shape (n_samples,), optional
        The weight of each row, as in `fit`.
    groups : array-like of shape (n_samples,), optional
        The subject or specimen of each row. Each group is held out as a unit, and counts as one observation.
    method : str, default "stacking"
        The method for the model weights, as in `arviz.compare`.

    Returns
    -------
    DataFrame
        The table of `arviz.compare`, with the best model first. Besides its `rank`, a model has these columns:

        - `elpd`, `se`: the sum over the rows of the log probability of the true class, and its standard error.
        - `elpd_diff`, `dse`: the difference in `elpd` from the best model, and its standard error.
        - `p_worse`: the probability that the model is worse than the best, by a normal approximation.
        - `diag_diff`: why that approximation may be poor: too few rows, or a small difference.
        - `p`: how much higher `elpd` is without cross-validation. It is NaN for a model from another library.
        - `log_loss`, `error`: the mean negative log probability of the true class, and the error rate.
        - `weight`: the weight of the model in an average of all the models.
        - `warning`: whether some rows could not be left out reliably. It replaces `diag_elpd`, which is empty.

        A group or a set of duplicate rows counts as one observation in `se`, `dse` and `p_worse`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, BayesianQDA, Jeffreys, compare
    >>> models = {"lda": BayesianLDA(Jeffreys()), "qda": BayesianQDA(Jeffreys())}
    >>> compare(models, *load_iris(return_X_y=True))["elpd"].round().to_dict()
    {'lda': -8.0, 'qda': -8.0}
    """
    if not isinstance(models, Mapping):
        raise TypeError(
            "models must be a dict with a name for each model, as in {'lda': first, 'logistic': second}; "
            f"got a {type(models).__name__}."
        )
    for model in models.values():
        evaluation.external_classifiers.validate_classifier(model)
    data = (X, y, sample_weight, groups)
    candidates = {}
    for name, model in models.items():
        with evaluation.comparison.add_model_name_to_errors(name):
            candidates[name] = _get_or_compute_fit(model, *data) if isinstance(model, Classifier) else model
    return evaluation.comparison.compare_models(candidates, *data, method)


def select_features(
    model: DiscriminantAnalysis,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    max_features: int | None = None,
) -> evaluation.feature_selection.Selection:
    """Find the smallest set of features that predicts about as well as the best, by a cross-validated forward search.

    Unlike stepwise discriminant analysis, it repeats the search inside each fold. Its scores are therefore valid for
    new rows, and it rarely selects any feature from pure noise. A categorical column counts as one feature.

    Parameters
    ----------
    model : BayesianLDA, BayesianQDA or BayesianRDA
        The estimator whose configuration scores each subset. It need not be fitted, and is not modified.
    X : array-like or DataFrame of shape (n_samples, n_features)
        The features of the training rows.
    y : array-like of shape (n_samples,)
        The class of each row.
    sample_weight : array-like of shape (n_samples,), optional
        The weight of each row, as in `fit`.
    groups : array-like of shape (n_samples,), optional
        The subject or specimen of each row. Each group is held out as a unit, and counts as one observation.
    max_features : int, optional
        The maximum number of features to select. By default, subsets of up to 50 features and the full set are
        evaluated.

    Returns
    -------
    Selection
        The selected features, and the cross-validated performance of each number of features. Report that
        performance: the `loo` of a model refitted to the selected features is optimistically biased, because they
        were selected on the same rows.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, Jeffreys, select_features
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> select_features(BayesianLDA(Jeffreys()), X, y, max_features=1).selected
    ['petal width (cm)']
    """
    if not isinstance(model, DiscriminantAnalysis) or isinstance(model, ImportedLDA | ImportedQDA):
        raise TypeError(
            "select_features refits the model to subsets of the columns, so model must be a BayesianLDA, BayesianQDA "
            f"or BayesianRDA; got a {type(model).__name__}."
        )
    return evaluation.feature_selection.run_feature_selection(
        model._build_config(), X, y, sample_weight, groups, max_features
    )


def from_posterior(idata: Any, X: Any = None, y: Any = None) -> DiscriminantAnalysis:
    """Convert posterior draws from your own PyMC model to a fitted classifier with Gaussian or Student-t classes.

    The result cannot be refitted. To refit a model, or to use any other likelihood, use `PyMCClassifier`.

    Parameters
    ----------
    idata : xarray.DataTree or xarray.Dataset
        The posterior draws, in the units of the rows to be classified. For K classes and p features, a draw has these
        variables:

        - `mu`, of shape (K, p), holds the class means. Its coordinates name the classes and the features.
        - `Sigma`, of shape (p, p) or (K, p, p), holds one shared covariance matrix or one for each class.
        - `pi`, of shape (K,), holds the class probabilities.
        - `nu`, a scalar or of shape (K,), is optional. If it is present, the classes are Student t with these degrees
          of freedom, and `Sigma` is their scale matrix.
    X : array-like or DataFrame of shape (n_samples, n_features), optional
        The training rows. Plug-in scores, leave-one-out cross-validation and error rates require them. If `idata` has a
        `log_likelihood` group, they are also used to verify that no other variable enters the likelihood.
    y : array-like of shape (n_samples,), optional
        The training labels. Required if `X` is passed.

    Returns
    -------
    BayesianLDA or BayesianQDA
        A `BayesianLDA` if the classes share `Sigma`, and otherwise a `BayesianQDA`.

    Raises
    ------
    ValueError
        If another variable enters the likelihood, or appears to. If that cannot be determined, a warning names the
        variable.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, from_posterior
    >>> X, y = load_iris(return_X_y=True)
    >>> model = BayesianLDA(random_state=0).fit(X, y)
    >>> from_posterior(model.idata_, X, y).predict(X[::50]).tolist()
    [0, 1, 2]
    """
    from bayesda.custom_model.trace_import import import_trace

    fit = import_trace(idata, X, y)
    return _make_fitted_estimator("lda" if fit.posterior.shared else "qda", {}, fit)


def load(path: str | PathLike[str], build: Any = None, X: Any = None, y: Any = None) -> Any:
    """Load a model that `save` wrote in this release or any earlier one. The file contains no code.

    Parameters
    ----------
    path : str or path
        The file that `save` wrote.
    build : callable, optional
        For a `PyMCClassifier`, the function with which it was fitted. It must define the same density.
    X, y : array-like, optional
        The training data, if `save` warned that `build` needs them.

    Returns
    -------
    BayesianLDA, BayesianQDA, BayesianRDA or PyMCClassifier
        The fitted model.

    Raises
    ------
    ValueError
        If the file is truncated, damaged, of another format, or from a later release; or if `build` defines a different
        model.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, Jeffreys, load
    >>> X, y = load_iris(return_X_y=True)
    >>> model = BayesianLDA(Jeffreys()).fit(X, y)
    >>> model.save("iris.nc")
    >>> load("iris.nc")
    BayesianLDA(covariance_prior=Jeffreys())
    """
    from bayesda.storage import netcdf
    from bayesda.storage.custom_model_schema import RebuildInputs

    saved = netcdf.load(path, RebuildInputs(build, X, y))
    return _make_fitted_estimator(saved.estimator, saved.parameters, saved.fit)

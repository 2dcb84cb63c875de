"""The public `ClassStatistics`, which are built from data or from a published summary, and can be added."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesda.dataset.passes import Dataset, normalize_weights, open_source
from bayesda.latent.missing_values import add_statistics, validate_imputation_is_stable
from bayesda.latent.training_data import build_training_data
from bayesda.statistics.sufficient_statistics import (
    MissingValueStatistics,
    Statistics,
    StudentTStatistics,
    rotate_to_principal_axes,
)
from bayesda.statistics.weights import WeightSums
from bayesda.tables.classes import align_by_name
from bayesda.tables.table import read_table
from bayesda.utils.arrays import Array


@dataclass(frozen=True, eq=False, repr=False)
class ClassStatistics(Statistics):
    """The count, mean and scatter matrix of each class, which suffice to fit LDA and QDA.

    Create them with `from_data` or `from_summary`, and pass them to an estimator's `fit_statistics` method. The
    statistics of separate batches of rows can be combined with `+` or `sum`.

    The missing values of a batch are imputed from that batch alone, so a small batch with many missing values cannot be
    added, and raises ValueError. A batch needs about 50 times as many rows as the average number of missing values per
    row, unless under 2% of its values are missing.

    Attributes
    ----------
    labels : ndarray of shape (n_classes,)
        The sorted class labels.
    counts : ndarray of shape (n_classes,)
        The number of rows in each class. With integer weights it is their sum, and with other weights it is their
        effective sample size.
    means : ndarray of shape (n_classes, n_features)
        The sample mean of each class. With missing values, `means` and `scatter` are expected values given the observed
        data.
    scatter : ndarray of shape (n_classes, n_features, n_features), or None
        Each class's sums of squares and cross products about its mean. It is None if there are over 200 features and
        fewer rows than features.
    factors : tuple of ndarray, or None
        If `scatter` is None, a matrix F for each class such that `F.T @ F` is its scatter matrix. The rows of F are the
        principal axes of the class, and not its training rows.
    gaps : object or None
        The counts, means and sums of squares of the observed values, or None if no value is missing.
    tails : object or None
        After a fit with `StudentT`, its degrees of freedom (`nu`) and the statistics without its row weights
        (`undiscounted`). Otherwise it is None.
    declared_order : list or None
        The class labels in the order of an ordered categorical `y`, or None if `y` was not ordered.
    weight_sums : object or None
        The sum of each class's weights and their effective sample size, or None if there was no `sample_weight`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import ClassStatistics
    >>> X, y = load_iris(return_X_y=True)
    >>> ClassStatistics.from_data(X[:70], y[:70]) + ClassStatistics.from_data(X[70:], y[70:])
    ClassStatistics(150 rows, 4 features, classes 0, 1, 2)
    """

    declared_order: list[Any] | None = None
    weight_sums: WeightSums | None = None

    @property
    def gaps(self) -> MissingValueStatistics | None:
        """The counts, means and sums of squares of the observed values, or None if no value is missing."""
        return self.missing

    @property
    def tails(self) -> StudentTStatistics | None:
        """The degrees of freedom and the unweighted statistics of a fit with `StudentT`, or else None."""
        return self.student_t

    @classmethod
    def from_data(cls, X: Any, y: Any, sample_weight: Any = None) -> ClassStatistics:
        """Compute the class statistics of labeled rows.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows, in any form that `BayesianLDA.fit` accepts, including Dask collections.
        y : array-like of shape (n_samples,)
            The class of each row.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row, as in `BayesianLDA.fit`.

        Returns
        -------
        ClassStatistics
            The count, mean and scatter matrix of each class.

        Examples
        --------
        >>> from bayesda import ClassStatistics
        >>> ClassStatistics.from_data([[1], [3], [10]], ["a", "a", "b"]).means.tolist()
        [[2.0], [10.0]]
        """
        source, weight_sums = normalize_weights(open_source(X, y, sample_weight))
        dataset = Dataset.from_source(source)
        statistics = build_training_data(dataset, student_t_model=None).statistics
        return make_class_statistics(statistics, dataset.profile.declared_order, weight_sums)

    @classmethod
    def from_summary(cls, counts: Any, means: Any, covariance: Any) -> Self:
        """Create class statistics from counts, means and covariances, such as those in a published table.

        Parameters
        ----------
        counts : mapping or sequence
            The number of rows in each class, by label or in the order of `means`.
        means : array-like or DataFrame of shape (n_classes, n_features)
            The mean of each class. The index and columns of a DataFrame give the labels and the feature names.
        covariance : array-like or mapping
            The unbiased sample covariance. Pass either the pooled within-class matrix, or one matrix for each class, as
            a mapping by label or an array of shape (n_classes, n_features, n_features). The rows and columns of a
            DataFrame are matched by name.

        Returns
        -------
        ClassStatistics
            The count, mean and scatter matrix of each class.

        Examples
        --------
        >>> from bayesda import ClassStatistics
        >>> ClassStatistics.from_summary({"men": 40, "women": 55}, [[178, 80], [165, 66]], [[49, 35], [35, 120]])
        ClassStatistics(95 rows, 2 features, classes 'men', 'women')
        """
        table = read_table(means)
        class_means = np.array(table.read_finite_block(), float)
        if np.isnan(class_means).any() or table.columns.levels or table.columns.empty_names:
            raise ValueError("means must be numeric, with no missing values.")
        if table.index is not None and not isinstance(table.index, pd.RangeIndex):
            labels = table.index.to_numpy()
        else:
            labels = np.array(list(counts.keys())) if hasattr(counts, "keys") else np.arange(len(class_means))
        row_counts = align_by_name(counts, labels, "counts")
        if row_counts.min() < 1 or len(set(labels)) != len(class_means):
            raise ValueError(
                f"means must have one row per class, with distinct labels, and each count must be at least 1; got "
                f"{len(class_means)} rows, {len(set(labels))} labels and a minimum count of {row_counts.min():g}."
            )
        if isinstance(covariance, dict):
            matrices = [covariance[label] for label in labels]
        else:
            matrices = list(covariance) if np.ndim(covariance) == 3 else [covariance] * len(labels)
        if isinstance(means, pd.DataFrame):
            matrices = [m.loc[means.columns, means.columns] if isinstance(m, pd.DataFrame) else m for m in matrices]
        covariances = np.array(matrices, float)
        if covariances.shape != (*class_means.shape, class_means.shape[1]) or not _are_covariances(covariances):
            raise ValueError(
                f"covariance must be one symmetric, positive semi-definite matrix of size {class_means.shape[1]}, "
                "or one for each class. Check for typing errors and heavy rounding."
            )
        order = np.argsort(labels)
        scatter = (row_counts - 1)[:, None, None] * (covariances + covariances.mT) / 2
        return cls(labels[order], row_counts[order], class_means[order], scatter[order], None, table.columns)

    def __add__(self, other: ClassStatistics) -> ClassStatistics:
        for term in (self, other):
            validate_imputation_is_stable(term, "Use larger chunks, or pass the chunks to partial_fit.")
        first_sums, second_sums = (term.weight_sums or WeightSums.from_unweighted(term) for term in (self, other))
        weight_sums = first_sums + second_sums
        statistics = add_statistics(
            self.scale_weights(weight_sums.compute_rescaling(first_sums, self.labels)),
            other.scale_weights(weight_sums.compute_rescaling(second_sums, other.labels)),
        )
        return make_class_statistics(
            rotate_to_principal_axes(statistics), self.declared_order or other.declared_order, weight_sums
        )

    def __radd__(self, zero: int) -> Self:
        return self if zero == 0 else NotImplemented  # sum() starts from 0


def make_class_statistics(
    statistics: Statistics, declared_order: list[Any] | None, weight_sums: WeightSums | None
) -> ClassStatistics:
    """Convert internal `statistics` to the public `ClassStatistics`."""
    return ClassStatistics(**{**vars(statistics), "declared_order": declared_order, "weight_sums": weight_sums})


def _are_covariances(matrices: Array) -> bool:
    sd = np.sqrt(np.abs(np.einsum("kjj->kj", matrices)))
    sd[sd == 0] = 1
    correlations = matrices / sd[:, :, None] / sd[:, None, :]
    is_symmetric = np.allclose(correlations, correlations.mT, atol=1e-6)
    return is_symmetric and bool(np.linalg.eigvalsh(correlations).min() > -1e-9)

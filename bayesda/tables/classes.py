"""The class labels of y, and validation of user-supplied values per class or per column."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bayesda.utils.arrays import Array
from bayesda.utils.messages import format_names

# Accepts thirds entered as 0.33.
_SUM_TOLERANCE = 0.0101


@dataclass(frozen=True)
class Classes:
    """The class labels of y, with their metadata.

    Attributes
    ----------
    labels
        All labels, sorted, as in `classes_`. This includes zero-weight classes, which are not fitted.
    declared_order
        The levels of an ordered categorical y, in declared order.
    is_closed
        Whether `classes` was passed to `partial_fit`, so that any other label raises ValueError.
    name
        The name of y in messages.
    """

    labels: Array
    declared_order: list[Any] | None = None
    is_closed: bool = False
    name: str = "y"

    def compute_display_order(self, labels: Array) -> Array:
        """Return the indices that put `labels` in the declared order, or 0, 1, ... unless that covers them all."""
        index_by_label = {label: k for k, label in enumerate(labels.tolist())}
        indices = [index_by_label[label] for label in self.declared_order or () if label in index_by_label]
        return np.array(indices) if len(indices) == len(labels) else np.arange(len(labels))

    def update_declared_order(self, order: list[Any] | None) -> Classes:
        """Return these classes with the declared `order`, unless it is None or lacks a label that the present has."""
        if order is None or not set(order) >= set(self.declared_order or ()) & set(self.labels.tolist()):
            return self
        return replace(self, declared_order=order)

    def build_categorical(self, labels: Array, class_indices: Array) -> pd.Categorical:
        """Return `labels[class_indices]`, missing at -1. If y was an ordered categorical, the result has its dtype."""
        categorical = pd.Categorical.from_codes(class_indices, pd.Index(labels))
        if self.declared_order is None or not set(labels.tolist()) <= set(self.declared_order):
            return categorical
        return categorical.set_categories(self.declared_order, ordered=True)

    def validate_positional_order(self, values: Any, argument_name: str) -> None:
        """Raise ValueError if a vector or matrix of `values` differs between sorted and declared class order."""
        if self.declared_order is None or values is None or np.isscalar(values) or hasattr(values, "keys"):
            return
        array = np.asarray(values)
        if set(array.shape) != {len(self.labels)}:
            return
        class_indices = self.compute_display_order(self.labels)
        declared_labels = self.labels[class_indices]
        if not np.array_equal(array, array[np.ix_(*[class_indices] * array.ndim)]):
            raise ValueError(
                f"The order of the values in {argument_name} is ambiguous, because y orders its classes as "
                f"{format_names(declared_labels)}, but classes_ sorts them as {format_names(self.labels)}. "
                f"Give {argument_name} by label, as a dict."
            )

    def read_values(self, values: Any, fitted_labels: Array, argument_name: str) -> Array:
        """Return one number for each of `fitted_labels`. `values` may also include the zero-weight classes."""
        self.validate_positional_order(values, argument_name)
        if isinstance(values, Mapping | pd.Series) or np.size(values) != len(self.labels):
            return align_by_name(values, fitted_labels, argument_name)
        return align_by_name(values, self.labels, argument_name)[np.searchsorted(self.labels, fitted_labels)]

    def read_probabilities(self, priors: Any, fitted_labels: Array) -> Array:
        """Validate `priors`, and return the probabilities of `fitted_labels`."""
        if isinstance(priors, str):
            if priors == "equal":
                return np.full(len(fitted_labels), 1 / len(fitted_labels))
            raise ValueError(
                f"priors must be 'equal', or give a probability for each of {format_names(self.labels)}; "
                f"got {priors!r}."
            )
        if isinstance(priors, Mapping | pd.Series):
            find_class_indices(priors.keys(), self.labels, "priors")
        values = self.read_values(priors, fitted_labels, "priors")
        user_values = self.read_values(priors, self.labels, "priors") if len(priors) == len(self.labels) else values
        if values.min() <= 0 or user_values.min() < 0 or abs(user_values.sum() - 1) > _SUM_TOLERANCE:
            raise ValueError(f"priors must be positive and sum to 1; got {user_values.tolist()}.")
        return values / values.sum()


def find_class_indices(
    requested_labels: Any, labels: Array, argument_name: str, all_labels: Array | None = None
) -> Array:
    """Return the indices in `labels` of one label or a list of labels, passed as the argument `argument_name`.

    `all_labels` also has the classes that were not fitted because their weight is zero.
    """
    requested_labels = list(requested_labels) if pd.api.types.is_list_like(requested_labels) else [requested_labels]
    index_by_label = {label: k for k, label in enumerate(labels)}
    if unknown := [label for label in requested_labels if label not in index_by_label]:
        if all_labels is not None:
            find_class_indices(unknown, all_labels, argument_name)
            raise ValueError(
                f"{argument_name} has the class {format_names(unknown)}, which the model cannot score because "
                "all its training rows had a sample_weight of 0. "
                f"Remove that class from {argument_name}, or refit with positive weights."
            )
        raise ValueError(
            f"{argument_name} has {format_names(unknown)}, which is not a known class; "
            f"the classes are {format_names(labels)}."
        )
    return np.array([index_by_label[label] for label in requested_labels], int)


def align_by_name(values: Any, names: Array, argument_name: str) -> Array:
    """Return `values` as an array in the order of `names`. A sequence is assumed to be in that order already."""
    if isinstance(values, Mapping | pd.Series):
        # Column names are strings, so each key also matches as a string.
        value_by_name = {str(key): value for key, value in values.items()} | dict(values.items())
        if missing := [name for name in names if name not in value_by_name]:
            raise ValueError(
                f"{argument_name} lacks a value for {format_names(missing)}. "
                f"It has values for {format_names(values.keys())}."
            )
        values = [value_by_name[name] for name in names]
    array = np.asarray(values, float)
    if array.shape != (len(names),) or not np.isfinite(array).all():
        raise ValueError(f"{argument_name} needs one finite number for each of {format_names(names)}; got {values!r}.")
    return array

"""Rows with missing values in the working space, and marginalization over those values.

Let P be the inverse of a scale matrix Psi, m a row's missing features, and d its deviation from a center, with
arbitrary values in the missing entries. With r = (P d)_m, the observed features o satisfy

    d_o' Psi_oo^-1 d_o = d' P d - r' P_mm^-1 r,      log|Psi_oo| = log|Psi| + log|P_mm|

and the conditional mean of the missing entries is d_m - P_mm^-1 r. So m missing values cost one m x m solve.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesda.utils.arrays import Array, compute_sum_of_squares

type WorkingRows = Array | IncompleteRows


class MissingPatterns(NamedTuple):
    """Rows grouped by missingness: pattern u has the rows `order[starts[u] : starts[u + 1]]` and mask `missing[u]`."""

    order: Array
    starts: Array
    missing: Array

    @classmethod
    def from_mask(cls, is_missing: Array, class_indices: Array | None = None) -> MissingPatterns:
        """Group the incomplete rows by `is_missing` (n, p). With `class_indices` (n,), no pattern spans two classes."""
        rows = np.flatnonzero(is_missing.any(axis=1))
        keys = np.packbits(is_missing[rows], axis=1).T
        keys = keys if class_indices is None else np.vstack([keys, class_indices[rows]])
        order = np.lexsort(keys)
        starts = np.flatnonzero(np.r_[True, np.diff(keys[:, order]).any(axis=0), True][: len(rows) + 1])
        return cls(rows[order], starts, is_missing[rows[order[starts[:-1]]]])

    def get_class_indices(self, class_indices: Array) -> Array:
        """Return the class index (U,) of each pattern, from the `class_indices` that were passed to `from_mask`."""
        return class_indices[self.order[self.starts[:-1]]].astype(int)


class MarginalCorrection(NamedTuple):
    """The terms to subtract from the distances (B, R, n), and to add to the log determinants (B, n)."""

    reduction: Array
    log_det: Array


@dataclass(frozen=True)
class IncompleteRows:
    """Rows `zero_filled` (n, q), with zeros where `is_missing` (n, p) is true. The axes are the features.

    `is_unseen` (n, p) is a mask of the entries that count as missing because their level did not occur in training.
    """

    zero_filled: Array
    is_missing: Array
    is_unseen: Array | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.zero_filled)

    def __getitem__(self, rows: Array | slice) -> IncompleteRows:
        is_unseen = None if self.is_unseen is None else self.is_unseen[rows]
        return replace(self, zero_filled=self.zero_filled[rows], is_missing=self.is_missing[rows], is_unseen=is_unseen)

    @cached_property
    def n_observed(self) -> Array:
        """Return the number (n,) of observed features in each row."""
        return self.is_missing.shape[1] - self.is_missing.sum(axis=1)

    @cached_property
    def _patterns(self) -> MissingPatterns:
        return MissingPatterns.from_mask(self.is_missing)

    def compute_marginal_correction(self, precision: Array, centers: Array) -> MarginalCorrection:
        """Return the correction for B `precision` matrices (B, q, q), each with R `centers` (B, R, q)."""
        from bayesda.kernels import missing_values

        result = MarginalCorrection(np.zeros((*centers.shape[:2], len(self))), np.zeros((len(centers), len(self))))
        arrays = (np.ascontiguousarray(values) for values in (self.zero_filled, precision, centers @ precision))
        missing_values.marginalize_missing_cells(
            *arrays, *self._patterns, *result, missing_values.allocate_pattern_scratch(self.zero_filled.shape[1])
        )
        return result

    def impute_conditional_mean(self, precision: Array, center: Array) -> Array:
        """Return the rows (n, q) imputed by their conditional means under `center` (q,) and `precision` (q, q)."""
        from bayesda.kernels import missing_values

        rows, q = self.zero_filled.copy(), len(center)
        pattern_classes, weights = np.zeros(len(self._patterns.missing), int), np.ones(len(self))
        parameters = (center[None].copy(), precision[None].copy())
        missing_values.impute_missing_cells(
            rows,
            weights,
            *self._patterns,
            pattern_classes,
            *parameters,
            np.zeros((1, q, q)),
            None,
            missing_values.allocate_pattern_scratch(q),
        )
        return rows


@dataclass(frozen=True)
class ProjectedIncompleteRows(IncompleteRows):
    """Incomplete rows of wide data, in the span with the orthonormal `basis` (q - 1, p).

    Outside the span, P is rho I. A row's missing features project onto the span along at most q - 1 directions F, where
    F F' = basis_m basis_m'. Each of its other missing directions only adds log rho to the log determinant. Along F,
    with z the row's coordinates in the span and c a center,

        P_mm = F' (P - rho I) F + rho I,      r = F' (P (z - c) - rho z)
    """

    basis: Array

    @cached_property
    def _pattern_factors(self) -> list[tuple[Array, Array]]:
        """Return the row indices and the factor F of each pattern."""
        order, starts, masks = self._patterns
        factors = []
        for rows, is_missing in zip(np.split(order, starts[1:-1]), masks, strict=False):
            factor = self.basis[:, is_missing]
            if factor.shape[1] > len(factor):
                eigenvalues, axes = np.linalg.eigh(factor @ factor.T)
                factor = axes * np.sqrt(np.maximum(eigenvalues, 0))
            factors.append((rows, factor))
        return factors

    def _iterate_blocks(self, precision: Array, centers: Array) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Yield each pattern's row indices, F, P_mm (B, f, f) and r (B, R, rows, f)."""
        rho = precision[:, -1:, -1:]
        excess = precision[:, :-1, :-1] - rho * np.eye(len(self.basis))
        row_terms = (self.zero_filled[:, :-1] @ excess)[:, None]
        center_terms = (centers[..., :-1] @ precision[:, :-1, :-1])[:, :, None]
        for rows, factor in self._pattern_factors:
            block = factor.T @ excess @ factor + rho * np.eye(factor.shape[1])
            yield rows, factor, block, (row_terms[:, :, rows] - center_terms) @ factor

    def compute_marginal_correction(self, precision: Array, centers: Array) -> MarginalCorrection:
        result = MarginalCorrection(np.zeros((*centers.shape[:2], len(self))), np.zeros((len(centers), len(self))))
        for rows, factor, block, r in self._iterate_blocks(precision, centers):
            flat = r.reshape(len(block), -1, factor.shape[1])
            result.reduction[..., rows] = np.vecdot(np.linalg.solve(block, flat.mT).mT, flat).reshape(r.shape[:-1])
            n_outside = self.is_missing[rows[0]].sum() - factor.shape[1]
            log_det = np.linalg.slogdet(block).logabsdet + n_outside * np.log(precision[:, -1, -1])
            result.log_det[:, rows] = log_det[:, None]
        return result

    def impute_conditional_mean(self, precision: Array, center: Array) -> Array:
        """Return the rows (n, q) with only their coordinates in the span imputed."""
        imputed = self.zero_filled.copy()
        for rows, factor, block, r in self._iterate_blocks(precision[None], center[None, None]):
            imputed[rows, :-1] -= (factor @ np.linalg.solve(block[0], r[0, 0].T)).T
        return imputed


def wrap_missing_values(standardized: Array) -> WorkingRows:
    """Return the rows (n, p) unchanged or, if any value is NaN, as `IncompleteRows`."""
    if not math.isnan(compute_sum_of_squares(standardized)):
        return standardized
    is_missing = np.isnan(standardized)
    return IncompleteRows(np.where(is_missing, 0, standardized), is_missing)


def restore_nan(z: WorkingRows) -> Array:
    """Return the rows as an array with NaN for missing values. This inverts `wrap_missing_values`."""
    return np.where(z.is_missing, np.nan, z.zero_filled) if isinstance(z, IncompleteRows) else z


def split_by_completeness(z: WorkingRows) -> Iterator[tuple[Array | slice, WorkingRows]]:
    """Yield the complete rows as an array, then the incomplete rows, each preceded by its index into `z`."""
    if not isinstance(z, IncompleteRows):
        yield slice(None), z
        return
    has_missing_values = z.is_missing.any(axis=1)
    if not has_missing_values.all():
        yield ~has_missing_values, z.zero_filled[~has_missing_values]
    if has_missing_values.any():
        yield has_missing_values, z[has_missing_values]


def map_by_completeness(
    z: WorkingRows, map_complete: Callable[[Array], Array], map_incomplete: Callable[[IncompleteRows], Array]
) -> Array:
    """Apply `map_complete` to the complete rows and `map_incomplete` to the others, and return results (K, n, ...).

    A row's result therefore does not depend on whether other rows have missing values.
    """
    subset_results = [
        (rows, map_incomplete(subset) if isinstance(subset, IncompleteRows) else map_complete(subset))
        for rows, subset in split_by_completeness(z)
    ]
    if len(subset_results) == 1:
        return subset_results[0][1]
    result = np.empty((len(subset_results[0][1]), len(z), *subset_results[0][1].shape[2:]))
    for rows, values in subset_results:
        result[:, rows] = values
    return result

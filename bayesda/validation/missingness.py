"""A test of whether the fraction of missing values differs between the classes."""

import numpy as np
from scipy.stats import hypergeom

from bayesda.statistics.sufficient_statistics import Statistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import FALSE_ALARM_RATE, POSITIVE_FLOOR
from bayesda.validation.results import AssumptionTest

# If this fraction of a Gaussian class is censored, the mean of the remaining values is biased by a third of an sd.
_LARGE_MISSING_FRACTION_DIFFERENCE = 0.2


def run_missingness_test(
    statistics: Statistics, column_indices: Array, independent_counts: Array
) -> AssumptionTest | None:
    """Compare each class's missing fraction with that of the others, by Fisher's exact test with Bonferroni's bound.

    The statistic is the range of the classes' missing fractions. Return None if no value is missing.
    """
    is_tested = independent_counts.round() > 0
    fractions = 1 - statistics.observed.counts[:, column_indices] / statistics.counts[:, None].clip(POSITIVE_FLOOR)
    fractions[~is_tested] = np.nan
    sizes = independent_counts[is_tested, None].round()
    missing_counts = (fractions[is_tested] * sizes).round()
    if not (is_incomplete := missing_counts.any(axis=0)).any():
        return None
    fractions, missing_counts = fractions[:, is_incomplete], missing_counts[:, is_incomplete]
    totals = missing_counts.sum(axis=0)
    differences = fractions[is_tested] - (totals - missing_counts) / (sizes.sum() - sizes).clip(POSITIVE_FLOOR)
    # Wide data have many cells but few distinct tables, and each tail probability is slow.
    tables, table_indices = np.unique(
        np.stack(np.broadcast_arrays(totals, sizes, missing_counts)).reshape(3, -1), axis=1, return_inverse=True
    )
    distribution = hypergeom(sizes.sum(), *tables[:2])
    tails = np.minimum(distribution.cdf(tables[2]), distribution.sf(tables[2] - 1))
    test_count = len(totals) * (len(sizes) if len(sizes) > 2 else 1)
    p_values = 2 * test_count * tails[table_indices].reshape(differences.shape)
    return AssumptionTest.from_columns(
        column_indices[is_incomplete],
        np.ptp(fractions[is_tested], axis=0),
        p_values.min(axis=0),
        ((np.abs(differences) >= _LARGE_MISSING_FRACTION_DIFFERENCE) & (p_values < FALSE_ALARM_RATE)).any(axis=0),
        fractions,
    )

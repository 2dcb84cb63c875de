"""Simulation of rows that have specified class statistics."""

import numpy as np

from bayesda.plan import DATA_DOMINATED_ROWS_PER_FEATURE
from bayesda.statistics.feature_space import FeatureSpace
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import Statistics
from bayesda.utils.constants import EVALUATION_ROW_COUNT


def simulate_rows(statistics: Statistics, space: FeatureSpace, rng: np.random.Generator) -> Rows:
    """Simulate Gaussian rows with exactly the training means and covariances, and the training counts up to a cap.

    A class is its mean plus Q F, where F'F is its scatter and Q is random, with orthonormal zero-sum columns.
    """
    max_class_size = max(
        EVALUATION_ROW_COUNT // len(statistics.labels), DATA_DOMINATED_ROWS_PER_FEATURE * space.n_features
    )
    class_rows = []
    for k in np.flatnonzero(statistics.counts).tolist():
        n = statistics.get_capped_row_count(k, max_class_size)
        factor = statistics.compute_principal_factor(k, space.column_indices, space.scale)[: n - 1]
        factor = factor * np.sqrt((n - 1) / max(statistics.counts[k] - 1, 1e-9))
        noise = rng.standard_normal((n, len(factor)))
        orthonormal, triangular = np.linalg.qr(noise - noise.mean(axis=0))
        values = np.tile(statistics.means[k], (n, 1))
        # The sign correction makes Q uniformly distributed.
        values[:, space.column_indices] += (orthonormal * np.sign(triangular.diagonal())) @ factor
        class_rows.append(Rows(values, np.full(n, k), np.ones(n)))
    return Rows.concatenate(class_rows)

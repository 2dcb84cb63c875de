"""PyTensor expressions in a Cholesky factor L, which the PyMC forms of the priors and of the likelihood share."""

from typing import Any

import numpy as np
import pytensor.tensor as pt


def compute_log_diagonal(chol: Any) -> Any:
    """Return log L_jj, (..., p)."""
    index = np.arange(chol.type.shape[-1])
    return pt.log(chol[..., index, index])


def compute_half_squared_norm(chol: Any, matrix: Any) -> Any:
    """Return |L^-1 M|^2 / 2 = tr(M M' Sigma^-1) / 2, over the last two axes."""
    return pt.sqr(pt.linalg.solve_triangular(chol, matrix, lower=True, b_ndim=2)).sum((-1, -2)) / 2


def compute_log_gram_jacobian(chol: Any) -> Any:
    """Return log |d Sigma / d L| = p log 2 + sum_j (p + 1 - j) log L_jj, where Sigma = L L'."""
    p = chol.type.shape[-1]
    return p * np.log(2) + (compute_log_diagonal(chol) * np.arange(p, 0, -1)).sum(-1)

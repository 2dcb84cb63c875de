"""Time each custom helper against the library call that it replaces: python -m benchmarks.plumbing"""

import arviz as az
import numpy as np
from arviz_stats.base import array_stats
from joblib import Parallel, delayed
from scipy import optimize, special, stats
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.utils import gen_batches

from bayesda.ensemble.calibration import INTERCEPT_SD, LOG_INVERSE_TEMPERATURE_SD, HeldOutLabels, calibrate
from bayesda.ensemble.yeo_johnson import YeoJohnson
from bayesda.resampling.folds import make_stratified_folds
from bayesda.resampling.groups import ObservationGroups
from bayesda.samplers.diagnostics import compute_bulk_ess, compute_rank_statistics
from bayesda.scoring.intervals import Interval
from bayesda.utils.arrays import log_softmax, softmax_in_place
from bayesda.utils.threads import thread_map
from benchmarks.datasets import measure_seconds


def calibrate_with_scipy(scores, held_out):
    def compute_loss(x, candidate_scores):
        log_proba = special.log_softmax(np.exp(x[0]) * candidate_scores + x[1:, None], axis=0)
        penalty = (x[0] / LOG_INVERSE_TEMPERATURE_SD) ** 2 + ((x[1:] / INTERCEPT_SD) ** 2).sum()
        return penalty / 2 - held_out.compute_log_score(log_proba[None])[0]

    return [
        optimize.minimize(compute_loss, np.zeros(4), candidate_scores, method="L-BFGS-B") for candidate_scores in scores
    ]


def iterate_call_pairs():
    """Yield (name, bayesda call, library call), at the sizes that fits and predictions use."""
    rng = np.random.default_rng(0)
    row = rng.normal(size=(3, 1))
    yield "log softmax, one row", lambda: log_softmax(row), lambda: special.log_softmax(row, 0)
    yield "softmax, one row", lambda: softmax_in_place(row), lambda: special.softmax(row, 0)
    matrices = list(rng.normal(size=(4, 200, 200)))
    yield (
        "thread map, four short tasks",
        lambda: list(thread_map(np.linalg.eigvalsh, matrices)),
        lambda: Parallel(-1, prefer="threads")(delayed(np.linalg.eigvalsh)(matrix) for matrix in matrices),
    )
    yield "one batch of rows", lambda: list(range(0, 1, 32)), lambda: list(gen_batches(1, 32))
    ids = np.arange(5000)
    groups = ObservationGroups(ids, ids // 1250, np.ones(5000), is_indivisible=True)
    yield (
        "ten folds, 5,000 rows",
        lambda: make_stratified_folds(groups),
        lambda: list(StratifiedGroupKFold(10).split(ids, groups.codes, ids)),
    )
    draws = rng.normal(size=(1000, 1000))
    yield "HDI, 1,000 rows", lambda: Interval(0.89, "hdi").compute_bounds(draws), lambda: az.hdi(draws)
    chains = rng.normal(size=(30, 4, 1000))
    yield (
        "R-hat, 30 quantities",
        lambda: compute_rank_statistics(chains),
        lambda: array_stats.rhat(chains),
    )
    yield "bulk ESS, 3 quantities", lambda: compute_bulk_ess(chains[:3]), lambda: array_stats.ess(chains[:3])
    z, skew = rng.normal(size=(10_000, 8)), np.linspace(-0.9, 0.9, 8)
    yield (
        "Yeo-Johnson, 10,000 x 8",
        lambda: YeoJohnson(np.zeros(8), np.ones(8), skew).transform(z),
        lambda: [stats.yeojohnson(column, 1 + column_skew) for column, column_skew in zip(z.T, skew, strict=True)],
    )
    held_out = HeldOutLabels(np.arange(150) % 3, np.ones(150), np.zeros(3))
    scores = 3 * (rng.normal(size=(64, 3, 150)) + np.eye(3)[held_out.codes].T)
    yield (
        "calibrating 64 candidates",
        lambda: calibrate(scores, np.zeros((0, 3, 150)), held_out),
        lambda: calibrate_with_scipy(scores, held_out),
    )


if __name__ == "__main__":
    for name, *calls in iterate_call_pairs():
        bayesda_seconds, library_seconds = (
            measure_seconds(call, 5 if measure_seconds(call, 1) > 0.05 else 201) for call in calls
        )
        print(
            f"{name}: {bayesda_seconds * 1e3:.3g} ms against {library_seconds * 1e3:.3g} ms, "
            f"{library_seconds / bayesda_seconds:.1f}x"
        )

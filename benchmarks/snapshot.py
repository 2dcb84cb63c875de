"""Record seeded outputs on both sides of each algorithm threshold, to show what a refactoring changes.

    python -m benchmarks.snapshot record DIRECTORY [PATTERN ...]    before the change
    python -m benchmarks.snapshot compare DIRECTORY [PATTERN ...]   after it

Draws depend on the processor, so record and compare on one machine. A pattern is a regular expression for case names.
"""

import argparse
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import bayesda
from bayesda import BayesianLDA, BayesianQDA, BayesianRDA, InverseWishart, Jeffreys, StudentT

ROUNDING_TOLERANCE = 1e-7
LDA, QDA, RDA = (partial(estimator, random_state=0) for estimator in (BayesianLDA, BayesianQDA, BayesianRDA))


def make_dataset(row_count, feature_count, missing_fraction=0.0, *, categorical=False, heavy_tails=False):
    """Return a table and labels for three unbalanced classes with correlated features."""
    rng = np.random.default_rng([row_count, feature_count])
    y = rng.permutation(np.array([0, 1, 1, 2, 1, 0, 2])[np.arange(row_count) % 7])
    noise = rng.normal(size=(row_count, feature_count)) + 0.6 * rng.normal(size=(row_count, 1))
    if heavy_tails:
        noise /= np.sqrt(rng.chisquare(4, (row_count, 1)) / 4)
    X = pd.DataFrame(noise * (1 + 0.3 * y[:, None]) + np.cos(np.outer(y + 1, np.arange(1, feature_count + 1))))
    X = X.add_prefix("x")
    if categorical:
        X["color"] = np.array(["red", "green", "blue"])[(y + (rng.random(row_count) < 0.5)) % 3]
        X["flag"] = rng.random(row_count) < 0.3 + 0.2 * y
    return X.mask(rng.random(X.shape) < missing_fraction * (X.columns != "flag")), y


def compute_outputs(model, X, y, *, with_reports, **metadata):
    """Return a fitted model's outputs by name. `with_reports` adds those that refit it or draw at length."""
    X_new = X[:12]
    X_incomplete = X_new.assign(x0=np.nan)
    scores, mu = model.discriminant_scores(X_new), model.idata_.posterior["mu"]
    outputs = {
        "proba": model.predict_proba(X_new),
        "proba_incomplete": model.predict_proba(X_incomplete),
        "scores": scores,
        "mcse": scores.coords.get("mcse", 0.0),
        "log_ratio": model.log_likelihood_ratio(X_new, 0, [1, 2]),
        "interval": model.predict_interval(X_new),
        "typicality": model.typicality(X_new),
        "transform": model.transform(X_new),
        "means": model.means_,
        "mu_sd": mu.std(("chain", "draw")),
    }
    with TemporaryDirectory() as output_directory:
        model.save(Path(output_directory, "model.nc"))
        outputs["proba_loaded"] = bayesda.load(Path(output_directory, "model.nc")).predict_proba(X_incomplete)
    if with_reports:
        outputs |= {
            "loo": model.loo(X, y, **metadata).proba[:200],
            "score_draws": model.discriminant_scores(X_new, "draws").mean(("chain", "draw")),
            "explanation": model.explain(X_new[:3], 0, 1),
            "class_shares": model.class_shares(X[:40]),
            "separation": model.separation(),
            "correlation": model.canonical_variates()["correlation"],
        }
    if with_reports and len(X) <= 150 and X.shape[1] <= 10:
        tree = model.inference_data(X, y, **metadata)
        outputs["log_likelihood"] = tree.log_likelihood["y"].mean(("chain", "draw"))
    return outputs


def run_fit(model, dataset, *, with_reports=True, **metadata):
    return compute_outputs(model.fit(*dataset, **metadata), *dataset, with_reports=with_reports, **metadata)


def run_partial_fit(model, dataset):
    X, y = dataset
    for rows in np.array_split(np.arange(len(y)), 4):
        model.partial_fit(X.iloc[rows], y[rows])
    return compute_outputs(model, X, y, with_reports=False)


def run_dask_fit(model, dataset):
    import dask.dataframe as dd

    frame = dd.from_pandas(dataset[0].assign(y=dataset[1]), 3)
    return compute_outputs(model.fit(frame.drop(columns="y"), frame["y"]), *dataset, with_reports=False)


def run_from_posterior(model, dataset):
    imported = bayesda.from_posterior(model.fit(*dataset).idata_, *dataset)
    return compute_outputs(imported, *dataset, with_reports=True)


def run_cross_validation(dataset):
    X, y = dataset
    model, groups = LDA(Jeffreys()), np.arange(len(y)) // 2
    models = {"lda": model, "rda": RDA(), "other": LinearDiscriminantAnalysis()}
    return {
        "compare": bayesda.compare(models, X, y)[["elpd", "se", "dse", "error"]],
        "plugin_groups": bayesda.evaluate(model, X, y, groups=groups, loo=True, kind="plugin").log_proba,
        "selection": bayesda.select_features(model, X, y).path.select_dtypes("number"),
        "simulated_error": LDA(InverseWishart()).fit(X, y).error_rate(),
    }


def iterate_cases() -> Iterator[tuple[str, Callable[[], dict]]]:
    """Yield each case's name, and a function that computes its outputs."""
    small, incomplete = make_dataset(70, 4), make_dataset(70, 4, 0.1)
    mixed, heavy = make_dataset(105, 3, 0.08, categorical=True), make_dataset(70, 3, heavy_tails=True)
    with_outlier = (small[0].mask(np.eye(70, 4, dtype=bool) & (np.arange(4) == 1), -999), small[1])
    wishart_lda, wishart_qda = partial(LDA, InverseWishart()), partial(QDA, InverseWishart())
    student_lda = partial(LDA, likelihood=StudentT())
    run_short_fit = partial(run_fit, with_reports=False)

    for name, make_model in {"lda": LDA, "qda": QDA, "rda": RDA}.items():
        yield f"{name}-complete", partial(run_fit, make_model(), small)
        yield f"{name}-missing", partial(run_fit, make_model(), incomplete)
        yield f"{name}-categorical", partial(run_fit, make_model(), make_dataset(105, 3, categorical=True))
        yield f"{name}-categorical-missing", partial(run_short_fit, make_model(), mixed)
        yield f"{name}-wide", partial(run_fit, make_model(draws=50), make_dataset(28, 210))
        yield f"{name}-wide-missing", partial(run_short_fit, make_model(draws=50), make_dataset(28, 210, 0.05))
        yield f"{name}-many-rows", partial(run_fit, make_model(), make_dataset(2800, 4))
        yield f"{name}-groups", partial(run_short_fit, make_model(), small, groups=np.arange(70) // 2)
    for feature_count in (13, 15):
        yield f"lda-14x{feature_count}", partial(run_short_fit, LDA(), make_dataset(14, feature_count))
    yield "lda-81-features", partial(run_short_fit, LDA(draws=50), make_dataset(140, 81))
    for row_count in (9, 14):
        X, y = make_dataset(row_count, 2)
        yield f"qda-binary-{row_count}", partial(run_short_fit, QDA(), (X.assign(x1=1.0 * (X["x1"] > 0)), y))
    for name, make_model in {"wishart-lda": wishart_lda, "wishart-qda": wishart_qda}.items():
        for row_count, feature_count in ((21, 12), (70, 4), (350, 4)):
            yield f"{name}-{row_count}", partial(run_fit, make_model(), make_dataset(row_count, feature_count))
        yield f"{name}-missing-gibbs", partial(run_short_fit, make_model(), incomplete)
        yield f"{name}-missing-em", partial(run_fit, make_model(), incomplete, sample_weight=np.linspace(0.5, 2, 70))
    yield "jeffreys-qda", partial(run_fit, QDA(Jeffreys()), small)
    yield "jeffreys-lda-missing", partial(run_fit, LDA(Jeffreys()), incomplete)
    yield "lda-missing-em", partial(run_short_fit, LDA(), make_dataset(7000, 6, 0.2))
    yield "lda-categorical-missing-em", partial(run_short_fit, LDA(), mixed, sample_weight=np.linspace(0.5, 2, 105))
    yield "wishart-lda-missing-loo", partial(run_fit, wishart_lda(), make_dataset(14_000, 5, 0.2))
    yield "rda-outlier", partial(run_fit, RDA(), with_outlier)
    yield "rda-subsample", partial(run_short_fit, RDA(), make_dataset(14_000, 4))
    yield "student-lda", partial(run_fit, student_lda(), heavy)
    yield "student-qda", partial(run_short_fit, QDA(likelihood=StudentT()), heavy)
    yield "student-lda-missing", partial(run_short_fit, student_lda(), incomplete)
    yield "student-lda-categorical-missing", partial(run_short_fit, student_lda(), mixed)
    yield "student-jeffreys-em", partial(run_fit, student_lda(Jeffreys()), heavy)
    yield "student-jeffreys-missing-em", partial(run_short_fit, student_lda(Jeffreys()), incomplete)

    large_incomplete, large_heavy = make_dataset(70_000, 8, 0.1), make_dataset(70_000, 8, heavy_tails=True)
    for name, run in {"memory": run_short_fit, "stream": run_partial_fit, "dask": run_dask_fit}.items():
        yield f"large-missing-{name}", partial(run, wishart_lda(), large_incomplete)
        yield f"large-student-{name}", partial(run, student_lda(InverseWishart()), large_heavy)
    yield "large-missing-rda", partial(run_short_fit, RDA(), large_incomplete)
    yield "stream-missing", partial(run_partial_fit, LDA(), mixed)
    yield "stream-student", partial(run_partial_fit, student_lda(), heavy)
    yield "from-posterior", partial(run_from_posterior, QDA(), small)
    yield "from-posterior-student", partial(run_from_posterior, student_lda(), heavy)
    yield "cross-validation", partial(run_cross_validation, small)


def describe_differences(actual: dict, expected: dict) -> list[str]:
    """Return the largest absolute difference of each output that changed by more than rounding."""
    descriptions = []
    for name, values in expected.items():
        if actual[name].shape != values.shape:
            descriptions.append(f"{name} has shape {actual[name].shape}, not {values.shape}")
        elif not np.allclose(actual[name], values, ROUNDING_TOLERANCE, ROUNDING_TOLERANCE, equal_nan=True):
            descriptions.append(f"{name} {np.nanmax(np.abs(actual[name] - values)):.2g}")
    return descriptions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["record", "compare"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("patterns", nargs="*", default=[""])
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    case_count = changed_count = 0
    for name, run_case in iterate_cases():
        if not any(re.search(pattern, name) for pattern in arguments.patterns):
            continue
        start_time, path = time.perf_counter(), arguments.directory / f"{name}.npz"
        outputs = {key: np.asarray(values, float) for key, values in run_case().items()}
        case_count += 1
        if arguments.command == "record":
            np.savez(path, **outputs)
            print(f"{name}: {time.perf_counter() - start_time:.1f} s", flush=True)
        elif differences := describe_differences(outputs, dict(np.load(path))):
            changed_count += 1
            print(f"{name}: {', '.join(differences)}", flush=True)
    print(f"{case_count} cases, {changed_count} changed")
    sys.exit(bool(changed_count or not case_count))


if __name__ == "__main__":
    main()

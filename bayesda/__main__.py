"""A demonstration on the wine data that scikit-learn ships: `python -m bayesda`."""

import argparse
import time
import warnings

import arviz as az
import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split

from bayesda import BayesianLDA
from bayesda.utils.threads import serial_blas


def main(*, nuts: bool) -> None:
    """Fit the wine data, and print predictions and diagnostics. If `nuts`, also compare with PyMC's NUTS."""
    warnings.filterwarnings("ignore", "PyTensor could not link to a BLAS")
    warnings.filterwarnings("ignore", category=FutureWarning, module="arviz")
    X, y = load_wine(return_X_y=True, as_frame=True)
    y = y.map({0: "A", 1: "B", 2: "C"})
    X_train, X_test, y_train, y_test = train_test_split(X, y, train_size=45, stratify=y, random_state=0)
    print(f"Fitting BayesianLDA to {len(X_train)} wines of 3 cultivars, with {X.shape[1]} features.")
    print("The first fit after installation is slow, because it compiles the sampler.")
    model = BayesianLDA(random_state=0).fit(X_train, y_train)
    start_time = time.perf_counter()
    posterior = model.fit(X_train, y_train).idata_
    print(f"A second fit, with 4,000 posterior draws, took {time.perf_counter() - start_time:.3f} s.")

    proba, bounds = model.predict_proba(X_test), model.predict_interval(X_test)
    scores = model.discriminant_scores(X_test, kind="plugin").values
    rows, predicted_classes, true_classes = (
        np.arange(len(proba)),
        proba.argmax(axis=1),
        np.searchsorted(model.classes_, y_test),
    )
    classical_proba = softmax(scores, axis=1)
    table = pd.DataFrame(
        {"true": y_test, "predicted": model.classes_[predicted_classes], "probability": proba[rows, predicted_classes]}
    )
    table[["lower", "upper"]] = bounds.values[rows, predicted_classes]
    table["classical"] = classical_proba[rows, predicted_classes]
    table[[f"delta_{label}" for label in model.classes_]] = scores
    print(
        f"\nThese are the least certain predictions among {len(X_test)} test rows.\nlower and upper are the "
        f"{bounds.ci_prob:.0%} credible interval of the probability.\nclassical is the probability from classical "
        "LDA, and the delta columns are its discriminant scores."
    )
    print(table.nsmallest(8, "probability").round(3).to_string())
    bayesian_loss, classical_loss = (-np.log(values[rows, true_classes]).mean() for values in (proba, classical_proba))
    print(
        f"The log-loss on the test rows is {bayesian_loss:.3f}, against {classical_loss:.3f} for classical LDA. Lower "
        "is better."
    )

    print("\nArviZ's summary of the mean alcohol content (mu) and the probability (pi) of each cultivar:")
    print(az.summary(posterior, var_names=["mu", "pi"], coords={"feature": ["alcohol"]}, round_to=3))
    az.diagnose(posterior, var_names=["mu", "Sigma", "pi"])

    if nuts:
        _compare_with_nuts(model)
    else:
        print(
            "\nTo check this posterior against PyMC's NUTS sampler, which takes a minute or two, run: python -m "
            "bayesda --nuts"
        )


def _compare_with_nuts(model: BayesianLDA) -> None:
    import pymc as pm

    print("\nSampling the same model with PyMC's NUTS...")
    start_time = time.perf_counter()
    with model.to_pymc(), serial_blas():
        nuts = pm.sample(1000, chains=4, random_seed=0, quiet=True)
    print(
        f"That took {time.perf_counter() - start_time:.0f} s. "
        "Posterior means differ, in Monte Carlo standard errors, by:"
    )
    max_z_score = 0.0
    for name in ("mu", "Sigma", "pi"):
        default_draws, nuts_draws = (tree.posterior[name] for tree in (model.idata_, nuts))
        z_scores = abs(default_draws.mean(("chain", "draw")) - nuts_draws.mean(("chain", "draw"))) / np.hypot(
            az.mcse(default_draws), az.mcse(nuts_draws)
        )
        print(
            f"  {name}: {float(z_scores.mean()):.2f} on average, {float(z_scores.max()):.2f} at most, "
            f"over {z_scores.size} entries"
        )
        max_z_score = max(max_z_score, float(z_scores.max()))
    if max_z_score > 5:
        raise SystemExit(f"The two samplers disagree: a posterior mean differs by {max_z_score:.1f} standard errors.")
    print("The two samplers agree. Monte Carlo error alone gives a difference of 0.8 on average.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nuts", action="store_true", help="also check the posterior against PyMC's NUTS")
    main(nuts=parser.parse_args().nuts)

"""LDA in which few features differ between the classes.

A regularized horseshoe prior shrinks most differences between the class means toward zero, and leaves the
large ones almost unchanged.

Run this example with: python models/horseshoe.py
"""

import arviz as az
import numpy as np
import pymc as pm

import bayesda


def build(X, y):
    """Build the model for the rows `X` and the class indices `y`, which start at 0."""
    n_classes, p = y.max() + 1, X.shape[1]
    center, scale = X.mean(0), X.std(0)
    coords = {"class": range(n_classes), "feature": range(p), "feature_bis": range(p)}
    with pm.Model(coords=coords) as model:
        X, y = pm.Data("X", X), pm.Data("y", y)
        pm.Categorical("label", pm.Dirichlet("pi", np.ones(n_classes), dims="class"), observed=y)
        global_scale = pm.HalfNormal("overall", 0.2)
        local_scale = pm.HalfCauchy("local", 1, dims="feature")
        shift_sd = (1 / (global_scale * local_scale) ** 2 + 1 / 2**2) ** -0.5  # capped at two standard deviations
        shifts = shift_sd * pm.ZeroSumNormal("shifts", shape=(p, n_classes)).T
        baseline = pm.Normal("baseline", 0, 1, dims="feature")
        mu = pm.Deterministic("mu", center + scale * (baseline + shifts), dims=("class", "feature"))
        chol, _, _ = pm.LKJCholeskyCov("chol", n=p, eta=2, sd_dist=pm.LogNormal.dist(np.log(scale), 1))
        pm.Deterministic("Sigma", chol @ chol.T, dims=("feature", "feature_bis"))
        pm.MvNormal("x", mu[y], chol=chol, observed=X)
    return model


def simulate(n_rows, seed):
    """Simulate eight features, of which only the first separates the two classes."""
    y = np.arange(n_rows) % 2
    X = np.random.default_rng(seed).normal(size=(n_rows, 8))
    X[:, 0] += 2 * y
    return X, y


if __name__ == "__main__":
    X, y = simulate(60, seed=0)
    model = bayesda.PyMCClassifier(build, draws=3000, target_accept=0.95, random_state=0).fit(X, y)
    print(az.summary(model.idata_, var_names="local"), model.loo(X, y), sep="\n")

"""A classifier for count features, such as the numbers of species in a trap or of words in a text.

Each count is negative binomial, which allows overdispersion relative to a Poisson. Each class's log rates are shrunk
toward a common baseline, by an amount that is estimated from the data.

Run this example with: python models/counts.py
"""

import arviz as az
import numpy as np
import pymc as pm

import bayesda


def build(X, y):
    """Build the model for the counts `X` and the class indices `y`, which start at 0."""
    n_classes, p = y.max() + 1, X.shape[1]
    log_mean_count = np.log(X.mean() + 0.5)
    with pm.Model(coords={"class": range(n_classes), "feature": range(p)}) as model:
        X, y = pm.Data("X", X), pm.Data("y", y)
        pm.Categorical("label", pm.Dirichlet("pi", np.ones(n_classes), dims="class"), observed=y)
        baseline = pm.Normal("baseline", log_mean_count, 2, dims="feature")
        shifts = pm.HalfNormal("spread", 1) * pm.ZeroSumNormal("shifts", shape=(p, n_classes)).T
        rate = pm.Deterministic("rate", pm.math.exp(baseline + shifts), dims=("class", "feature"))
        pm.NegativeBinomial("counts", mu=rate[y], alpha=pm.LogNormal("alpha", 1, 1), observed=X)
    return model


def simulate(n_rows, seed):
    """Simulate four overdispersed counts in three classes."""
    y = np.arange(n_rows) % 3
    rates = np.array([[1, 4, 0.5, 9], [4, 4, 0.2, 3], [1, 12, 2, 3]])[y]
    return np.random.default_rng(seed).negative_binomial(3, 3 / (3 + rates)), y


if __name__ == "__main__":
    X, y = simulate(90, seed=0)
    model = bayesda.PyMCClassifier(build, random_state=0).fit(X, y)
    print(az.summary(model.idata_, var_names=["rate", "alpha"]))
    print(bayesda.compare({"counts": model, "lda": bayesda.BayesianLDA()}, X, y))

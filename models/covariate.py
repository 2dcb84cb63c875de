"""LDA that adjusts for a covariate.

The first column, such as age, shifts the features equally in every class. The model conditions on it and gives it no
density, so it is not evidence of the class: if the patients are older than the controls, age does not predict illness.

Run this example with: python models/covariate.py
"""

import arviz as az
import numpy as np
import pymc as pm

import bayesda


def build(X, y):
    """Build the model for the rows `X`, whose first column is the covariate, and the zero-based class indices `y`."""
    n_classes, p = y.max() + 1, X.shape[1] - 1
    center, scale = X.mean(0), X.std(0)
    with pm.Model(coords={"class": range(n_classes), "measurement": range(p)}) as model:
        X, y = pm.Data("X", X), pm.Data("y", y)
        pm.Categorical("label", pm.Dirichlet("pi", np.ones(n_classes), dims="class"), observed=y)
        # The likelihood uses the training mean, so wrap it in pm.Data, which is saved with the model.
        covariate = X[:, 0, None] - pm.Data("typical_covariate", center[0])
        mu = pm.Normal("mu", center[1:], 2 * scale[1:], dims=("class", "measurement"))
        slope = pm.Normal("slope", 0, scale[1:] / scale[0], dims="measurement")
        chol, _, _ = pm.LKJCholeskyCov("chol", n=p, eta=2, sd_dist=pm.LogNormal.dist(np.log(scale[1:]), 1))
        pm.MvNormal("x", mu[y] + covariate * slope, chol=chol, observed=X[:, 1:])
    return model


def simulate(n_rows, seed, age_difference=15):
    """Simulate two markers that rise with age. Class 1 is older, and its first marker is higher by 1.5."""
    rng, y = np.random.default_rng(seed), np.arange(n_rows) % 2
    age = rng.normal(45 + age_difference * y, 10)
    markers = rng.normal(size=(n_rows, 2)) + np.outer(age, [0.1, 0.05]) + np.outer(y, [1.5, 0])
    return np.c_[age, markers], y


if __name__ == "__main__":
    X, y = simulate(120, seed=0)
    model = bayesda.PyMCClassifier(build, random_state=0).fit(X, y)
    print(az.summary(model.idata_, var_names="slope"))
    for name, classifier in {"with the covariate": model, "standard LDA": bayesda.BayesianLDA().fit(X, y)}.items():
        print(f"Accuracy at equal ages, {name}: {classifier.score(*simulate(2000, seed=1, age_difference=0)):.2f}")

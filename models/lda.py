"""Bayesian LDA in plain PyMC, row by row. Run it: python models/lda.py

This is the model behind bayesda.BayesianLDA, with LKJ(ridge=0) and a given NormalMeans prior.
"""

import arviz as az
import numpy as np
import pymc as pm
from sklearn.datasets import load_iris


def build(X, y, center, scale, kappa=0.1, eta=2.0):
    """X is (rows, p), y holds 0..K-1, and `center` and `scale` (p,) place the priors."""
    n_classes, p = y.max() + 1, X.shape[1]
    with pm.Model(coords={"class": range(n_classes), "feature": range(p), "feature_bis": range(p)}) as model:
        pi = pm.Dirichlet("pi", np.ones(n_classes), dims="class")
        chol, _, _ = pm.LKJCholeskyCov("chol", n=p, eta=eta, sd_dist=pm.LogNormal.dist(np.log(scale), 1))
        pm.Deterministic("Sigma", chol @ chol.T, dims=("feature", "feature_bis"))
        mu = pm.MvNormal("mu", center, chol=chol / np.sqrt(kappa), dims=("class", "feature"))
        pm.Categorical("y", pi, observed=y)
        pm.MvNormal("x", mu[y], chol=chol, observed=X)
    return model


if __name__ == "__main__":
    X, y = load_iris(return_X_y=True)
    with build(X, y, center=X.mean(0), scale=X.std(0)):
        print(az.summary(pm.sample(chains=4, random_seed=0), var_names=["mu", "pi"]))

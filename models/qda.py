"""Bayesian QDA in plain PyMC, row by row. Run it: python models/qda.py

This is the model behind bayesda.BayesianQDA, with LKJ(ridge=0) and a given NormalMeans prior.
"""

import arviz as az
import numpy as np
import pymc as pm
from sklearn.datasets import load_iris


def build(X, y, center, scale, kappa=0.1, eta=2.0):
    """X is (rows, p), y holds 0..K-1, and `center` and `scale` (p,) place the priors."""
    n_classes, p = y.max() + 1, X.shape[1]
    with pm.Model(coords={"class": range(n_classes), "feature": range(p), "feature_bis": range(p)}) as model:
        pm.Categorical("y", pm.Dirichlet("pi", np.ones(n_classes), dims="class"), observed=y)
        means, covariances = [], []
        for k in range(n_classes):  # LKJCholeskyCov cannot be batched
            chol, _, _ = pm.LKJCholeskyCov(f"chol{k}", n=p, eta=eta, sd_dist=pm.LogNormal.dist(np.log(scale), 1))
            means.append(pm.MvNormal(f"mu{k}", center, chol=chol / np.sqrt(kappa)))
            covariances.append(chol @ chol.T)
            pm.MvNormal(f"x{k}", means[k], chol=chol, observed=X[y == k])
        pm.Deterministic("mu", pm.math.stack(means), dims=("class", "feature"))
        pm.Deterministic("Sigma", pm.math.stack(covariances), dims=("class", "feature", "feature_bis"))
    return model


if __name__ == "__main__":
    X, y = load_iris(return_X_y=True)
    with build(X, y, center=X.mean(0), scale=X.std(0)):
        print(az.summary(pm.sample(chains=4, random_seed=0), var_names=["mu", "pi"]))

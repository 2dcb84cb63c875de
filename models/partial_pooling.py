"""Partially pooled class covariances.

Each class covariance is a weighted average of a common and a class-specific LKJ covariance. The weight is
estimated: `pooling` near 1 is LDA, and near 0 it is QDA.

Run this example with: python models/partial_pooling.py
"""

import arviz as az
import numpy as np
import pymc as pm
from sklearn.datasets import load_iris

import bayesda


def build(X, y):
    """Build the model for the rows `X` and the class indices `y`, which start at 0."""
    n_classes, p = y.max() + 1, X.shape[1]
    within_sd = np.sqrt(np.mean([X[y == k].var(0) for k in range(n_classes)], axis=0))

    def build_lkj_covariance(name):
        chol, _, _ = pm.LKJCholeskyCov(name, n=p, eta=2, sd_dist=pm.LogNormal.dist(np.log(within_sd), 0.5))
        return chol @ chol.T

    center, scale = X.mean(0), X.std(0)
    coords = {"class": range(n_classes), "feature": range(p), "feature_bis": range(p)}
    with pm.Model(coords=coords) as model:
        X, y = pm.Data("X", X), pm.Data("y", y)
        pm.Categorical("label", pm.Dirichlet("pi", np.ones(n_classes), dims="class"), observed=y)
        mu = pm.Normal("mu", center, 2 * scale, dims=("class", "feature"))
        pooling, common = pm.Beta("pooling", 2, 2), build_lkj_covariance("common")
        covariances = [pooling * common + (1 - pooling) * build_lkj_covariance(f"own{k}") for k in range(n_classes)]
        pm.Deterministic("Sigma", pm.math.stack(covariances), dims=("class", "feature", "feature_bis"))
        for k, covariance in enumerate(covariances):
            pm.MvNormal(f"x{k}", mu[k], cov=covariance, observed=X[pm.math.eq(y, k)])
    return model


if __name__ == "__main__":
    X, y = load_iris(return_X_y=True)
    model = bayesda.PyMCClassifier(build, target_accept=0.9, random_state=0).fit(X, y)
    print(az.summary(model.idata_, var_names="pooling"), model.loo(X, y), sep="\n")

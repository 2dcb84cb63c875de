"""LDA with Student-t classes, whose heavy tails limit the influence of outliers.

This is the model of bayesda.BayesianLDA(likelihood=bayesda.StudentT()), under the priors of lda.py.

Run this example with: python models/student_t.py
"""

import arviz as az
import numpy as np
import pymc as pm
from sklearn.datasets import load_iris

import bayesda


def build(X, y, center=None, scale=None, kappa=0.1, eta=2.0):
    """Build the model for the rows `X` and the class indices `y`, which start at 0.

    `center` is the prior mean of the class means, and `kappa` is the weight of that prior in rows. `scale` is the prior
    median of the standard deviations. A larger `eta` shrinks the correlations more.
    """
    n_classes, p = y.max() + 1, X.shape[1]
    center = X.mean(0) if center is None else center
    scale = X.std(0) if scale is None else scale
    coords = {"class": range(n_classes), "feature": range(p), "feature_bis": range(p)}
    with pm.Model(coords=coords) as model:
        X, y = pm.Data("X", X), pm.Data("y", y)
        pm.Categorical("label", pm.Dirichlet("pi", np.ones(n_classes), dims="class"), observed=y)
        chol, _, _ = pm.LKJCholeskyCov("chol", n=p, eta=eta, sd_dist=pm.LogNormal.dist(np.log(scale), 1))
        pm.Deterministic("Sigma", chol @ chol.T, dims=("feature", "feature_bis"))
        mu = pm.MvNormal("mu", center, chol=chol / np.sqrt(kappa), dims=("class", "feature"))
        nu = pm.Truncated("nu", pm.Gamma.dist(2, 0.1), lower=1)
        pm.MvStudentT("x", nu, mu=mu[y], chol=chol, observed=X)
    return model


if __name__ == "__main__":
    X, y = load_iris(return_X_y=True)
    model = bayesda.PyMCClassifier(build, random_state=0).fit(X, y)
    print(az.summary(model.idata_, var_names=["mu", "nu"]), model.loo(X, y), sep="\n")

"""Compatibility of the row-level PyMC model with `idata_` and with PyMC's functions."""

from functools import partial

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

from bayesda import LKJ, InverseWishart, LogNormal, NormalMeans, StudentT
from tests.datasets import (
    LDA,
    QDA,
    convert_to_pandas,
    ignore_convergence_warning,
    make_mixed_table,
    make_unbalanced_dataset,
)

NUMERIC = convert_to_pandas(*make_unbalanced_dataset((30, 40, 25), 2))
CASES = {
    "gaussian": (QDA, NUMERIC),
    "closed form": (partial(LDA, InverseWishart(), priors=[0.2, 0.3, 0.5]), NUMERIC),
    "student": (partial(LDA, likelihood=StudentT()), NUMERIC),
    "fixed nu": (partial(QDA, likelihood=StudentT(6)), NUMERIC),
    "levels": (LDA, make_mixed_table(missing_fraction=0)),
    "raw": (QDA, make_mixed_table()),
    "raw student": (partial(LDA, likelihood=StudentT()), make_mixed_table()),
}
pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.filterwarnings("error:The effect of Potentials")]


@pytest.mark.parametrize("case", CASES)
@ignore_convergence_warning
def test_pymc_log_likelihood_and_replicates_match_inference_data(case):
    make_model, (X, y) = CASES[case]
    model = make_model(draws=400).fit(X, y)
    inference_tree = model.inference_data(X, y)
    with model.to_pymc(X, y) as graph:
        assert {rv.name for rv in graph.free_RVs} <= set(model.idata_.posterior.data_vars)
        first_draws = model.idata_.isel(draw=slice(4))
        pymc_log_likelihood = pm.compute_log_likelihood(
            first_draws, progressbar=False, compile_kwargs={"mode": "FAST_COMPILE"}
        ).log_likelihood
        samples = pm.sample_posterior_predictive(model.idata_, var_names=["x"], progressbar=False, random_seed=0)
    assert_allclose(
        pymc_log_likelihood["x"] + pymc_log_likelihood["y"], inference_tree.log_likelihood["y"][:, :4], atol=1e-6
    )
    replicates = [tree.posterior_predictive["x"].values[:, :, y == "oak"] for tree in (samples, inference_tree)]
    actual, expected = (np.quantile(values, [0.02, 0.25, 0.5, 0.75, 0.98], axis=(0, 1, 2)) for values in replicates)
    assert (abs(actual - expected) < 0.1 * (expected[3] - expected[1])).all()


def test_prior_predictive_works_without_fit():
    X, y = NUMERIC
    model = LDA(LKJ(2, LogNormal(10, 0.01)), mean_prior=NormalMeans(50, 4), likelihood=StudentT())
    samples = pm.sample_prior_predictive(2000, model=model.to_pymc(X, y), random_seed=0)
    assert samples.prior["nu"].min() >= 1
    assert samples.prior["nu"].mean() == pytest.approx(20, abs=1.2)
    assert np.median(samples.prior_predictive["x"]) == pytest.approx(50, abs=0.5)


def test_to_pymc_supports_graphviz_do_and_observe():
    X, y = NUMERIC
    graph = LDA(likelihood=StudentT()).to_pymc(X, y)
    assert not graph.potentials
    assert all(name in pm.model_to_graphviz(graph).source for name in ("Sigma", "mu", "nu", "obs"))
    intervened_graph = pm.do(graph, {"mu": np.full((3, 2), 1e6), "Sigma": np.eye(2), "nu": 30.0})
    assert_allclose(pm.draw(intervened_graph["x"], random_seed=0, mode="FAST_COMPILE"), 1e6, atol=10)
    observed_graph = pm.observe(graph, {"nu": 4.0, "Sigma": np.eye(2)})
    assert {"nu", "Sigma"} <= {rv.name for rv in observed_graph.observed_RVs}
    assert np.isfinite(observed_graph.compile_logp(mode="FAST_COMPILE")(observed_graph.initial_point()))


def test_to_pymc_uses_fitted_priors_unless_parameters_changed():
    X, y = NUMERIC
    model = LDA().fit(X, y)
    assert model.to_pymc(X[y == "oak"], y[y == "oak"]).coords["class"] == ("ash", "elm", "oak")
    assert "nu" in model.set_params(likelihood=StudentT()).to_pymc(X, y)
    with pytest.raises(ValueError, match=r"to_pymc\(X, y\)"):
        model.fit(X, y).to_pymc()

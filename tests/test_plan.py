"""Test that a fit records the algorithm that it used, saves it, and states it in `summary`."""

import numpy as np
import pytest

import bayesda
from bayesda import LKJ, BayesianLDA, BayesianQDA, BayesianRDA, InverseWishart, Jeffreys, StudentT
from bayesda.plan import InferencePlan
from bayesda.storage.migrations import version6
from bayesda.storage.schema import SavedModel, write_model
from tests.datasets import ignore_convergence_warning

pytestmark = ignore_convergence_warning

# Each case has an estimator, the shape of X, the fraction of missing cells, and the expected plan.
CASES = {
    "default": (BayesianLDA(draws=100), (60, 3), 0, InferencePlan("hmc")),
    "wide": (BayesianLDA(), (20, 21), 0, InferencePlan("closed_form")),
    "wide_lkj": (BayesianLDA(LKJ(), draws=100), (20, 21), 0, InferencePlan("hmc")),
    "few_missing": (BayesianQDA(InverseWishart(), draws=100), (60, 3), 0.1, InferencePlan("hmc", "sampling")),
    "many_missing": (BayesianLDA(InverseWishart()), (4000, 12), 0.2, InferencePlan("closed_form", "em")),
    "improper_missing": (BayesianLDA(Jeffreys()), (60, 3), 0.1, InferencePlan("closed_form", "em")),
    "wide_missing": (BayesianLDA(), (20, 300), 0.1, InferencePlan("closed_form", "regression")),
    "student_t": (BayesianLDA(likelihood=StudentT(), draws=100), (60, 3), 0, InferencePlan("hmc", None, "sampling")),
    "student_t_missing": (
        BayesianLDA(likelihood=StudentT(), draws=100),
        (60, 3),
        0.1,
        InferencePlan("hmc", "sampling", "sampling"),
    ),
    "improper_student_t": (
        BayesianLDA(Jeffreys(), likelihood=StudentT()),
        (60, 3),
        0.1,
        InferencePlan("closed_form", "em", "em"),
    ),
    "ensemble": (BayesianRDA(), (60, 3), 0.1, InferencePlan("ensemble", "em")),
}


@pytest.mark.parametrize("name", CASES)
def test_plan_matches_the_posterior_and_is_saved_and_summarized(name, tmp_path):
    model, shape, missing_fraction, expected = CASES[name]
    rng = np.random.default_rng(0)
    y = np.arange(shape[0]) % 2
    X = np.where(rng.random(shape) < missing_fraction, np.nan, rng.standard_normal(shape) + y[:, None])
    fit = model.set_params(random_state=0).fit(X, y)._fit
    assert fit.plan == expected
    assert (fit.posterior.base.run is not None) == (expected.algorithm == "hmc")

    model.save(tmp_path / "model.nc")
    loaded = bayesda.load(tmp_path / "model.nc")
    assert loaded._fit.plan == expected
    is_approximate = bool({"em", "regression"} & {expected.missing_values, expected.student_t_weights})
    assert ("approximate" in loaded.summary().sampler) == is_approximate

    # The migration derives the plan from the posterior itself, so it is an independent check on the record.
    document = write_model(SavedModel(fit.config.kind, {}, fit))
    saved_plan = document.pop("plan")
    assert version6.upgrade(document)["plan"] == saved_plan

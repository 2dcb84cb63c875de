"""Upgrade a document of format version 2 to version 3. Its model and predictions are unchanged."""

import numpy as np

from bayesda.storage.document import Document


def upgrade(document: Document) -> Document:
    """Add the keys of version 3, with values that disable the features that they store."""
    document["assessment"] = {
        "tallies": [],
        "clumped": False,
        "discrete": [],
        "skewed": [],
        "heavy_tailed": [],
        "overconfident": False,
        "typicality": None,
    }
    posterior = document["posterior"]
    posterior["monte_carlo"]["scale_search_steps"] = 0
    if "prior" in posterior and (covariance := posterior["prior"]["covariance"])["kind"] == "lkj":
        covariance |= {"learned_eta": False, "tilt": np.zeros(covariance["ridge"].shape[:2])}
    if posterior["kind"] == "conjugate":
        posterior["scale_doubt"] = np.zeros(1)
    if posterior["kind"] == "collapsed_draws":
        location = posterior["location"][None]
        posterior |= {"location": location, "kappa": posterior["kappa"][None], "residual": np.zeros_like(location)}
        posterior["hyperparameters"] = {}
        if (potential := posterior["potential"]) is not None:
            potential["tilt"] = np.zeros(potential["scatter"].shape[:2])
    if posterior["kind"] == "ensemble":  # version 2 used the members as the descriptive models
        posterior["descriptions"] = [
            {
                "weight": member["weight"],
                "law": member["untransformed"],
                "scale_doubt": np.zeros(1),
                "prior_kappa": member["prior_kappa"],
            }
            for member in posterior["members"]
        ]
    return document

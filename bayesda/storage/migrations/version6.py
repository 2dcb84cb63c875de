"""Upgrade a document of format version 6 to version 7. Its model and predictions are unchanged."""

from bayesda.storage.document import Document

_ALGORITHMS = {"conjugate": "closed_form", "ensemble": "ensemble", "plain_draws": "imported", "own_model": "nuts"}


def upgrade(document: Document) -> Document:
    """Add the `plan`, which follows from the kind of posterior, the settings and the statistics."""
    posterior, statistics = document["posterior"], document["statistics"]
    algorithm = _ALGORITHMS.get(posterior["kind"])
    if algorithm is None:
        scales = posterior["prior"]["covariance"].get("sd") or {}
        algorithm = "nuts" if document["settings"]["sampler"] == "nuts" or scales.get("kind") == "pymc" else "hmc"
    missing_values = student_t_weights = None
    if algorithm != "imported" and posterior["kind"] != "own_model":
        if (likelihood := posterior["likelihood"])["kind"] == "student_t":
            student_t_weights = "sampling" if likelihood["by_em"] is None else "em"
        if (missing := statistics["gaps"]) is not None:
            missing_values = "regression" if missing["imputed_scatter"] is None else "em"
            if posterior["kind"] == "augmented_draws" or student_t_weights == "sampling":
                missing_values = "sampling"
    plan = {"algorithm": algorithm, "missing_values": missing_values, "student_t_weights": student_t_weights}
    return document | {"plan": plan}

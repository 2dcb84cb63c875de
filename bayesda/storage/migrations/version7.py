"""Upgrade a document of format version 7 to version 8. Its model and predictions are unchanged."""

from bayesda.storage.document import Document


def upgrade(document: Document) -> Document:
    """Return the document with the fields that version 8 adds."""
    _add_prior_hierarchy(document)
    _add_closed_form_fields(document)
    _add_member_counts(document)
    return _add_discrete_category_fields(_add_imputation_target(document))


def _add_prior_hierarchy(document: Document) -> None:
    """Record that the horseshoe's global scale was fixed, and that LKJ had no pooling and no basis."""
    posterior = document["posterior"]
    if (prior := posterior.get("prior")) is None:
        return
    if prior["means"]["kind"] == "horseshoe":
        prior["means"]["is_scale_sampled"] = False
    if prior["covariance"]["kind"] == "lkj":
        prior["covariance"] |= {"pooling": None, "basis": None}
    if posterior.get("potential") is not None:
        posterior["potential"]["basis"] = None


def _add_member_counts(document: Document) -> None:
    """Give the members of an ensemble no `counts`, so that their draws remain those of their posteriors."""
    for member in document["posterior"].get("members", ()):
        member["counts"] = None


def _add_imputation_target(document: Document) -> Document:
    """Record that missing values were imputed under a covariance that was shrunk toward the identity."""

    def upgrade_statistics(section: Document | None) -> Document | None:
        if section is None:
            return None
        missing, student_t = section["gaps"], section["tails"]
        return section | {
            "gaps": missing and missing | {"has_factor_target": False},
            "tails": student_t and student_t | {"undiscounted": upgrade_statistics(student_t["undiscounted"])},
        }

    return document | {"statistics": upgrade_statistics(document["statistics"])}


def _add_closed_form_fields(document: Document) -> None:
    """Add the inverse Wishart's `inflation`, and list any `standouts` of the normal prior among its `center_errors`."""
    if (prior := document["posterior"].get("prior")) is None:
        return
    if prior["covariance"]["kind"] == "inverse_wishart":
        prior["covariance"]["inflation"] = 1.0
    if prior["means"]["kind"] == "normal":
        error = prior["means"].pop("standouts")
        prior["means"]["center_errors"] = [] if error is None else [{"kind": "spike_and_slab", **error}]


def _add_discrete_category_fields(document: Document) -> Document:
    """Mark any model of the categorical features as Gaussian, and every feature as unordered."""
    posterior = document["posterior"]
    levels = posterior.get("levels") and posterior["levels"] | {"kind": "gaussian"}
    return document | {"columns": document["columns"] | {"orders": []}, "posterior": posterior | {"levels": levels}}

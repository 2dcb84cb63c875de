"""Upgrade a document of format version 3 to version 4. Its model and predictions are unchanged."""

from bayesda.storage.document import Document


def upgrade(document: Document) -> Document:
    """Add the keys of version 4, with values that disable the features that they store."""
    document["columns"]["dummies"] = []
    posterior = document["posterior"]
    if "prior" in posterior:
        posterior["prior"]["means"]["standouts"] = None
        posterior["prior"]["covariance"] |= {"pooling": 0.0, "borrowed_scatter": 0.0, "borrowed_df": 0.0}
    posterior |= {"levels": None, "gap_doubt": None}
    posterior["monte_carlo"]["far_variance"] = 8.0
    if document["statistics"] is not None:
        document["statistics"]["gaps"] = None
    if posterior["kind"] == "ensemble":
        posterior["evidence"] = {"shares": None, "gaps": None, "numbers": None}
        posterior["usual_observed"] = len(document["space"]["kept_columns"])
        posterior["wild_beyond"] = None
        for member in posterior["members"]:
            member["term_weights"] = []
    return document

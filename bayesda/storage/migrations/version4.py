"""Upgrade a document of format version 4 to version 5. Its model and predictions are unchanged."""

from bayesda.storage.document import Document


def upgrade(document: Document) -> Document:
    """Add the keys of version 5, with values that disable the features that they store."""
    if document["settings"] is not None:
        document["settings"] |= {"likelihood": None, "target_accept": 0.8}
    if document["statistics"] is not None:
        document["statistics"]["tails"] = None
    document["posterior"]["monte_carlo"] |= {"tight_rows": 30.0, "tight_variance": 0.0, "tight_own_variance": 0.0}
    if "prior" in document["posterior"]:
        document["posterior"]["prior"]["tails"] = None
    return document | {"replicates": None}

"""Upgrade a document of format version 5 to version 6. Its model and predictions are unchanged."""

from bayesda.storage.document import Document


def upgrade(document: Document) -> Document:
    """Add the keys of version 6. Version 5 fitted every weight as a count, which needs no `weight_sums`."""
    document["columns"]["text"] = []
    posterior = document["posterior"]
    if "r_hat" in posterior:  # its sampler ran until it met these limits, and did not compute a tail ESS
        posterior |= {"min_tail_ess": posterior["least_ess"], "ess_limit": 400, "r_hat_limit": 1.05}
    return document | {"weight_sums": None}

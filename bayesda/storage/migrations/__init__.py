"""One module per old format version, which upgrades a saved document to the next version."""

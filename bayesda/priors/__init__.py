"""Priors. Each module defines a user-facing specification and the resolved prior that a fit uses.

A specification, such as `LKJ`, is an immutable dataclass in the user's units; None means "estimate from the data". A
per-feature value may be a scalar, a sequence over all the columns of X, or a mapping or Series by column name.

A resolved prior, such as `LKJPrior`, has a value for every hyperparameter and is in the working space. It provides its
density, draws, PyMC form and description.
"""

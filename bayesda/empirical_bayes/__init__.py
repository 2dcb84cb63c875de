"""Estimate the hyperparameters of the default priors from the class statistics."""

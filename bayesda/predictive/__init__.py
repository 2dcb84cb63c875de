"""Posterior predictive distributions, which score new rows. `base.py` has the interface."""

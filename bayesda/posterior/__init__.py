"""Posteriors of the class means and covariances. `parameters.py` has the interface that reports use."""

"""User-defined PyMC models: fit one for `PyMCClassifier`, or import its draws for `from_posterior`."""

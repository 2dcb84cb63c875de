"""Bayesian linear, quadratic and regularized discriminant analysis, with the interface of scikit-learn."""

import lazy_loader

# Each public name is listed in __init__.pyi, and imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

__version__ = "0.2.0"

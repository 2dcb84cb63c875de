"""Measure predictive performance: leave-one-out, metrics, model comparison and feature selection.

Modules load on first use, so that fitting and predicting do not import xarray or ArviZ.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Reports on a `Fit`: parameters, class separation, canonical variates, error rates, the summary and ArviZ data.

Modules load on first use, so that fitting and predicting do not import xarray or ArviZ.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

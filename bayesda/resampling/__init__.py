"""Groups of dependent rows, folds, the cross-validation loop, and simulated rows."""

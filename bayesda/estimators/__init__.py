"""The scikit-learn classifiers, which validate input, delegate computation and store the fitted state."""

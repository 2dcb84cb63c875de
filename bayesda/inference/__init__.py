"""Fit LDA, QDA and RDA: `entry_points.py` reads and checks the data, and `pipeline.py` computes the `Fit`."""

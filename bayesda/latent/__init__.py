"""Latent variables (missing values and Student-t weights), the EM loop, and the resulting `TrainingData`."""

"""Checks on the training data: errors and warnings about the input, and tests of the model's assumptions."""

"""Probability distributions. Their functions take and return arrays."""

"""Training data as a source of batches, in memory or in Dask, and the passes that fitting makes over it."""

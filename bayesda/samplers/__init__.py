"""Markov chain Monte Carlo: the driver of the Gibbs sampler, its HMC initialization, NUTS, and diagnostics."""

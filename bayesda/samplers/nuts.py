"""Sample a PyMC model with nutpie."""

import warnings
from contextlib import suppress
from typing import Any

import nutpie
import pymc as pm
import xarray as xr

from bayesda.utils.arrays import Array
from bayesda.utils.precision import use_float64
from bayesda.utils.progress import REFRESH_SECONDS, progress_bar
from bayesda.utils.threads import get_thread_count, serial_blas

# nutpie's default, which suffices because the built-in models are whitened.
_WARM_UP_DRAW_COUNT = 400
# Maps nutpie's name for each sampler statistic to ArviZ's.
_ARVIZ_STAT_NAMES = {
    "diverging": "diverging",
    "energy": "energy",
    "n_steps": "n_steps",
    "step_size": "step_size",
    "logp": "lp",
    "mean_tree_accept": "acceptance_rate",
    "maxdepth_reached": "reached_max_treedepth",
}


@use_float64()
def compile_model(model: pm.Model, variable_names: list[str]) -> Any:
    """Compile `model` for nutpie, so that its draws contain the variables in `variable_names`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "PyTensor could not link to a BLAS")
        return nutpie.compile_pymc_model(model, var_names=variable_names)


def sample_nuts(
    compiled_model: Any,
    chain_count: int,
    chain_length: int,
    seed: int,
    *,
    show_progress: bool,
    tune: int = _WARM_UP_DRAW_COUNT,
    target_accept: float = 0.8,
) -> tuple[xr.Dataset, dict[str, Array]]:
    """Run NUTS on `compiled_model`, and return the draws and the sampler statistics (chain, draw)."""
    completed_fractions = [0.0]

    def record_progress(chains: list[Any]) -> None:
        finished_count = sum(chain.finished_draws for chain in chains)
        completed_fractions.append(finished_count / (chain_count * (tune + chain_length)))

    with serial_blas(), progress_bar("Sampling", visible=show_progress) as advance_progress:
        # A blocking call would swallow Ctrl-C and return unfinished chains.
        sampler = nutpie.sample(
            compiled_model,
            draws=chain_length,
            tune=tune,
            chains=chain_count,
            cores=min(chain_count, get_thread_count()),
            seed=seed,
            target_accept=target_accept,
            save_warmup=False,
            progress_bar=False,
            progress_callback=record_progress,
            blocking=False,
        )
        trace, reported_fraction = None, 0.0
        try:
            while trace is None:
                with suppress(TimeoutError):
                    trace = sampler.wait(timeout=REFRESH_SECONDS)
                advance_progress((completed_fraction := completed_fractions[-1]) - reported_fraction)
                reported_fraction = completed_fraction
        except KeyboardInterrupt:
            sampler.cancel()
            raise
    sample_stats = {name: trace.sample_stats[nutpie_name].values for nutpie_name, name in _ARVIZ_STAT_NAMES.items()}
    return trace.posterior.to_dataset(), sample_stats

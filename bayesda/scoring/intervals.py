"""Credible intervals that follow ArviZ's settings, and conversion of draws to labeled arrays and summary tables."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import betaincinv

from bayesda.utils.arrays import Array

# A difference is treated as significant if it exceeds this many standard errors.
SIGNIFICANT_Z_SCORE = 2.0

INTERVAL_COLUMNS = ["estimate", "lower", "upper"]
# Probabilities of evenly spaced quantiles, which replace draws when the distribution has a closed form.
QUANTILE_GRID = (np.arange(1000) + 0.5) / 1000


@dataclass(frozen=True)
class Interval:
    """An interval's probability, and its kind: "eti" (equal tails) or "hdi" (shortest)."""

    prob: float
    kind: str

    @classmethod
    def from_arguments(cls, ci_prob: float | None = None, ci_kind: str | None = None) -> Interval:
        """Build an interval specification, with defaults from `arviz.rcParams`."""
        from arviz_base import rcParams

        prob = rcParams["stats.ci_prob"] if ci_prob is None else ci_prob
        kind = rcParams["stats.ci_kind"] if ci_kind is None else ci_kind
        if not 0 < prob < 1 or kind not in ("eti", "hdi"):
            raise ValueError(
                f"ci_prob must lie between 0 and 1, and ci_kind must be 'eti' or 'hdi'; "
                f"got ci_prob={prob!r} and ci_kind={kind!r}."
            )
        return cls(float(prob), kind)

    @property
    def attrs(self) -> dict[str, float | str]:
        """Metadata for a labeled result."""
        return {"ci_prob": self.prob, "ci_kind": self.kind}

    @property
    def description(self) -> str:
        """The name of the interval in a sentence or a plot."""
        return f"{100 * self.prob:g}% {'interval' if self.kind == 'eti' else 'highest-density interval'}"

    def __str__(self) -> str:
        return f"{100 * self.prob:g}% {self.kind.upper()}"

    def compute_bounds(self, draws: Array) -> Array:
        """Reduce the last axis of `draws` to (lower, upper), with one vectorized sort. ArviZ would loop over rows."""
        sorted_draws = np.sort(draws)
        n = draws.shape[-1]
        if self.kind == "hdi":
            width = min(int(self.prob * n), n - 1)
            start = (sorted_draws[..., width:] - sorted_draws[..., : n - width]).argmin(axis=-1)
            return np.take_along_axis(sorted_draws, start[..., None] + np.array([0, width]), -1)
        position = (n - 1) * (1 + np.array([-self.prob, self.prob])) / 2
        floor_values = sorted_draws[..., np.floor(position).astype(int)]
        return floor_values + position % 1 * (sorted_draws[..., np.ceil(position).astype(int)] - floor_values)

    def summarize(self, draws: xr.DataArray, estimate: Array | None = None) -> xr.DataArray:
        """Replace chain and draw by a last dimension, `statistic`. The default estimate is the mean."""
        template = draws.isel(chain=0, draw=0, drop=True)
        values = draws.transpose(..., "chain", "draw").values.reshape(*template.shape, -1)
        center = values.mean(axis=-1) if estimate is None else estimate
        table = np.concatenate([center[..., None], self.compute_bounds(values)], -1)
        coords = {**template.coords, "statistic": INTERVAL_COLUMNS}
        return xr.DataArray(table, coords, (*template.dims, "statistic"), draws.name, self.attrs)

    def tabulate(self, draws: xr.DataArray) -> pd.DataFrame:
        """Summarize `draws` (chain, draw, m) as a DataFrame with m rows and the columns `INTERVAL_COLUMNS`."""
        table = self.summarize(draws).to_pandas()
        assert isinstance(table, pd.DataFrame)
        table.attrs = dict(self.attrs.items())
        return table.rename_axis(columns=None)

    def estimate_proportion(self, successes: Array, trials: Array | float) -> Array:
        """Return `successes / trials` with Jeffreys interval bounds, shaped (..., 3); NaN where `trials` is 0."""
        successes, trials = np.broadcast_arrays(np.asarray(successes, float), trials)
        a = successes[..., None] + 0.5
        b = (trials - successes)[..., None] + 0.5
        if self.kind == "hdi":
            bounds = self.compute_bounds(betaincinv(a, b, QUANTILE_GRID))
        else:
            bounds = betaincinv(a, b, (1 + np.array([-self.prob, self.prob])) / 2)
        proportion = successes / np.where(trials > 0, trials, np.nan)
        return np.stack(
            [proportion, np.minimum(bounds[..., 0], proportion), np.maximum(bounds[..., 1], proportion)], -1
        )


def label_draws(values: Array, n_chains: int, name: str | None = None, /, **coords: object) -> xr.DataArray:
    """Label draws (S, ...) with the dimensions chain, draw and those in `coords`."""
    values = values.reshape(n_chains, -1, *values.shape[1:])
    coords = {"chain": np.arange(n_chains), "draw": np.arange(values.shape[1]), **coords}
    return xr.DataArray(values, coords, tuple(coords), name)


def is_draws_kind(kind: str) -> bool:
    """Return whether `kind` is "draws". Raise ValueError unless it is "summary" or "draws"."""
    if kind not in ("summary", "draws"):
        raise ValueError(f"kind must be 'summary' or 'draws'; got {kind!r}.")
    return kind == "draws"

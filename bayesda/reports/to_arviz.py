"""Conversion of a fit to ArviZ DataTrees, in the units of X."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.utils import gen_batches

from bayesda.dataset.replicates import sum_by_id
from bayesda.distributions.categorical_regression import DiscreteRegression
from bayesda.distributions.gaussian import GaussianDraws, get_covariance_index
from bayesda.inference.fit import Fit
from bayesda.plan import MAX_DENSE_FEATURES
from bayesda.posterior.base import MAX_DRAW_BYTES
from bayesda.predictive.construction import make_corrected_draw_scorer, make_log_density_scorer
from bayesda.priors.base import NUMERIC_VARIABLE_NAMES
from bayesda.priors.means import LabeledDraws
from bayesda.scoring.intervals import label_draws
from bayesda.scoring.label_index import LabeledTree, add_label_coordinate
from bayesda.scoring.probabilities import compute_block_row_count
from bayesda.statistics.rows import Rows
from bayesda.tables.table import Table
from bayesda.utils.arrays import Array, sample_classes, softmax_in_place
from bayesda.utils.constants import MAX_ARVIZ_BYTES, MIN_REPORT_DRAW_COUNT
from bayesda.utils.progress import collect_with_progress, progress_bar
from bayesda.utils.threads import thread_map_after_first


@dataclass(frozen=True)
class _DatasetBuilder:
    """Adds dimensions and coordinates to arrays whose first axis is the draws of all chains.

    `obs` holds the labels of the training rows.
    """

    fit: Fit
    obs: pd.Index | None = None

    def make_variable(self, values: Array, *dims: str) -> xr.Variable:
        n_chains = self.fit.posterior.monte_carlo.n_chains
        return xr.Variable(("chain", "draw", *dims), values.reshape(n_chains, -1, *values.shape[1:]))

    def make_dataset(self, variables: dict[str, xr.Variable], **named_coords: Any) -> xr.Dataset:
        """Return a Dataset of `variables`, with coordinates for each of their dimensions."""
        sizes = {dim: size for variable in variables.values() for dim, size in variable.sizes.items()}
        features = self.fit.feature_names
        named_coords |= {"obs": self.obs, "class": self.fit.labels, "feature": features, "feature_bis": features}
        if "pair" in sizes:
            first, second = np.triu_indices(len(features), 1)
            named_coords["pair"] = features[first] + " ~ " + features[second]
        coords: dict[Any, Any] = {dim: named_coords.get(str(dim), np.arange(size)) for dim, size in sizes.items()}
        return xr.Dataset(variables, coords, {"inference_library": "bayesda"})

    def make_scalar_dataset(self, variables: dict[str, Array]) -> xr.Dataset:
        return self.make_dataset({name: self.make_variable(values) for name, values in variables.items()})

    def make_parameter_dataset(
        self,
        mean: Array,
        covariances: GaussianDraws | None,
        pi: Array,
        nu: Array | None,
        hyperparameters: dict[str, LabeledDraws],
    ) -> xr.Dataset:
        """Return a Dataset of the parameter draws, in the units of X.

        Constants would give NaN diagnostics, so `corr` holds only the pairs above the diagonal, and a fixed pi or nu is
        omitted.
        """
        space = self.fit.space
        mu = mean * space.scale
        mu += space.center
        variables = {"mu": self.make_variable(mu, "class", "feature")}
        if covariances is not None:
            class_dims = () if self.fit.posterior.shared else ("class",)
            sigma = covariances.compute_covariance() if class_dims else covariances.compute_covariance()[:, 0]
            sigma *= np.outer(space.scale, space.scale)
            sd = np.sqrt(np.einsum("...jj->...j", sigma))
            variables["Sigma"] = self.make_variable(sigma, *class_dims, "feature", "feature_bis")
            variables["sd"] = self.make_variable(sd, *class_dims, "feature")
            if space.n_features > 1:
                variables["corr"] = self.make_variable(_compute_correlations(sigma, sd), *class_dims, "pair")
        if not self.fit.proportions.is_fixed:
            variables["pi"] = self.make_variable(pi, "class")
        if nu is not None and np.ptp(nu, axis=0).any():
            variables["nu"] = self.make_variable(nu[:, 0]) if nu.shape[1] == 1 else self.make_variable(nu, "class")
        coords: dict[str, Array] = {}
        if (
            (regression := self.fit.posterior.categorical_regression) is not None
            and self.fit.config
            and self.fit.config.kind != "rda"
        ):
            coords = self._add_numeric_blocks(variables, regression.layout.numeric_features)
        for name, hyperparameter in hyperparameters.items():
            variables[name] = self.make_variable(hyperparameter.values, *hyperparameter.coords)
            coords |= hyperparameter.coords
        return self.make_dataset(variables, **coords)

    def _add_numeric_blocks(self, variables: dict[str, xr.Variable], numeric_indices: Array) -> dict[str, Array]:
        """Add the numeric blocks of `mu` and `Sigma`, which are free in the PyMC model, and return their coords."""
        names = NUMERIC_VARIABLE_NAMES
        dims = {"feature": names.feature, "feature_bis": names.feature_bis}
        for full_name, name in (("mu", names.mu), ("Sigma", names.sigma)):
            if full_name in variables and len(numeric_indices):
                numeric_block = variables[full_name].isel(dict.fromkeys(dims, numeric_indices), missing_dims="ignore")
                variables[name] = xr.Variable(
                    [dims.get(str(dim), dim) for dim in numeric_block.dims], numeric_block.values
                )
        return dict.fromkeys(dims.values(), self.fit.feature_names[numeric_indices])

    def make_predictive_dataset(
        self, draws: GaussianDraws, nu: Array | None, labels: Array, class_indices: Array, rng: np.random.Generator
    ) -> xr.Dataset:
        """Return a Dataset of the drawn `labels` (S, n) and of features drawn given the observed `class_indices`."""
        x = rng.standard_normal((len(draws), len(class_indices), self.fit.space.n_features))
        if nu is not None:  # the leading columns of a factor belong to the numeric features
            row_nu = np.broadcast_to(nu, (len(draws), draws.n_classes))[:, class_indices]
            x[..., : self.fit.select_numeric().space.n_features] /= np.sqrt(rng.chisquare(row_nu) / row_nu)[..., None]
        for k in range(draws.n_classes):
            factor = draws.factor[:, get_covariance_index(k, draws.n_groups)]
            x[:, class_indices == k] = x[:, class_indices == k] @ factor.mT + draws.mean[:, k, None]
        x *= self.fit.space.scale
        x += self.fit.space.center
        return self.make_dataset({"y": self.make_variable(labels, "obs"), "x": self.make_variable(x, "obs", "feature")})


def _compute_correlations(sigma: Array, sd: Array) -> Array:
    """Return the correlations (..., pairs) above the diagonal."""
    p = sd.shape[-1]
    first, second = np.triu_indices(p, 1)
    correlations = sigma.reshape(*sd.shape[:-1], -1).take(first * p + second, axis=-1)
    correlations /= sd.take(first, axis=-1)
    correlations /= sd.take(second, axis=-1)
    return correlations


def _build_posterior_groups(fit: Fit, chain_length: int, *, with_covariances: bool) -> dict[str, xr.Dataset]:
    posterior = fit.posterior
    builder = _DatasetBuilder(fit)
    is_full_length = chain_length == posterior.monte_carlo.chain_length
    draw_indices = slice(None) if is_full_length else posterior.monte_carlo.get_thinned_indices(chain_length)
    draws = posterior.draws.take(draw_indices) if with_covariances else None
    mean = posterior.draw_feature_means(fit.space, chain_length) if draws is None else draws.mean
    hyperparameters = posterior.label_hyperparameters(draw_indices, fit.units)
    nu = None if posterior.nu is None else posterior.nu[draw_indices]
    groups = {"posterior": builder.make_parameter_dataset(mean, draws, fit.pi_draws[draw_indices], nu, hyperparameters)}
    if (run := posterior.base.run) and (stats := run.sample_stats):
        groups["sample_stats"] = builder.make_scalar_dataset(
            {name: values.ravel()[draw_indices] for name, values in stats.items()}
        )
    constants: dict[str, xr.Variable] = {"pi": xr.Variable("class", fit.pi)} if fit.proportions.is_fixed else {}
    if nu is not None and "nu" not in groups["posterior"]:
        constants["nu"] = xr.Variable((), nu[0, 0]) if nu.shape[1] == 1 else xr.Variable("class", nu[0])
    if constants:
        groups["constant_data"] = builder.make_dataset(constants)
    return groups


def _build_custom_model_tree(fit: Fit, variables: dict[str, LabeledDraws]) -> xr.DataTree:
    n_chains = fit.posterior.monte_carlo.n_chains
    posterior = {
        name: label_draws(variable.values.copy(), n_chains, None, **variable.coords)
        for name, variable in variables.items()
    }
    run = fit.posterior.base.run
    assert run is not None
    stats = {name: label_draws(values.ravel(), n_chains) for name, values in run.sample_stats.items()}
    return xr.DataTree.from_dict({"posterior": xr.Dataset(posterior), "sample_stats": xr.Dataset(stats)})


@progress_bar("Generating posterior draws")
def build_posterior_tree(fit: Fit, max_bytes: float = np.inf) -> xr.DataTree:
    """Return the posterior and the sampler statistics. Above `max_bytes`, omit Sigma first and then thin the draws."""
    monte_carlo = fit.posterior.monte_carlo
    if (variables := fit.custom_variables) is not None:
        return _build_custom_model_tree(fit, variables)
    n_classes, p = len(fit.labels), fit.space.n_features
    mean_bytes = 8 * monte_carlo.n_draws * n_classes * p
    covariance_bytes = 12 * monte_carlo.n_draws * (1 if fit.posterior.shared else n_classes) * p**2  # with `corr`
    with_covariances = fit.space.has_feature_covariances and mean_bytes + covariance_bytes <= max_bytes
    chain_length = max(int(monte_carlo.chain_length * min(max_bytes / mean_bytes, 1)), 1)
    groups = _build_posterior_groups(fit, chain_length, with_covariances=with_covariances)
    return LabeledTree(children={name: LabeledTree(add_label_coordinate(group)) for name, group in groups.items()})


def build_inference_tree(fit: Fit, table: Table, rows: Rows) -> xr.DataTree:
    """Return the posterior with the data, log likelihood, prior and predictive groups that `inference_data` adds."""
    posterior = fit.posterior
    p = fit.space.n_features
    bytes_per_draw = np.dtype(float).itemsize * len(rows) * (p + len(fit.labels))
    draw_count = max(MAX_ARVIZ_BYTES // bytes_per_draw, MIN_REPORT_DRAW_COUNT)
    chain_length = posterior.monte_carlo.compute_thinned_length(draw_count)
    total_bytes = bytes_per_draw * chain_length * posterior.monte_carlo.n_chains
    if not fit.space.has_feature_covariances or total_bytes > MAX_DRAW_BYTES:
        raise ValueError(
            f"Predictive draws of {len(rows)} rows by {p} features exceed the limit ({MAX_DENSE_FEATURES} features, "
            "1 GB). model.loo(X, y) and bayesda.evaluate work at this size."
        )
    builder = _DatasetBuilder(fit, table.row_labels)
    groups = _build_posterior_groups(fit, chain_length, with_covariances=True)
    groups["observed_data"] = xr.Dataset(
        {"y": ("obs", rows.codes), "x": (("obs", "feature"), rows.values[:, fit.space.column_indices])},
        {"obs": table.row_labels, "feature": fit.feature_names},
    )

    draw_indices = posterior.monte_carlo.get_thinned_indices(chain_length)
    draws = posterior.draws.take(draw_indices)
    nu = None if posterior.nu is None else posterior.nu[draw_indices]
    pi = fit.pi_draws[draw_indices]
    log_pi = np.log(pi.T)[:, None]
    compute_log_density = make_log_density_scorer(posterior, draw_indices, fit.standardized)
    compute_scores = make_corrected_draw_scorer(posterior, fit.predictive, draw_indices)
    rng = fit.make_rng("posterior predictive")
    uniforms = rng.random((len(rows), len(draw_indices)))

    def score_block(block: slice) -> tuple[Array, Array]:
        """Return log p(x, y) at the observed labels, and a predictive label per row and draw. Both are (n, S)."""
        z, class_indices = fit.space.embed(rows.values[block]), rows.codes[block]
        block_log_joint = (
            compute_log_density(z)[class_indices, np.arange(len(class_indices))] + log_pi[class_indices, 0]
        )
        return block_log_joint, sample_classes(softmax_in_place(compute_scores(z) + log_pi), uniforms[block])

    blocks = list(gen_batches(len(rows), compute_block_row_count(fit, len(draw_indices))))
    log_joint, labels = map(
        np.vstack,
        zip(*collect_with_progress("Drawing", thread_map_after_first(score_block, blocks), len(blocks)), strict=True),
    )
    log_scale = np.log(fit.space.scale)
    if isinstance(regression := posterior.categorical_regression, DiscreteRegression):
        log_scale[regression.layout.indicator_features] = 0
    log_jacobian = ~np.isnan(rows.values[:, fit.space.column_indices]) @ log_scale
    row_log_likelihood = (log_joint.T - log_jacobian) * fit.preprocess_rows(rows).weights
    if rows.groups is None:
        log_likelihood = builder.make_variable(row_log_likelihood, "obs")
    else:
        log_likelihood = builder.make_variable(sum_by_id(rows.groups, row_log_likelihood.T).T, "group")
    log_likelihood.attrs["description"] = "log p(x, y | parameters): the joint density that was fitted"
    groups["log_likelihood"] = builder.make_dataset({"y": log_likelihood})
    groups["posterior_predictive"] = builder.make_predictive_dataset(draws, nu, labels.T, rows.codes, rng)

    nu_prior = posterior.base.require_prior().degrees_of_freedom if nu is not None and fit.can_refit else None
    nu_log_prior = {} if nu_prior is None or nu is None else nu_prior.compute_log_density(nu[:, 0])
    if (
        log_prior := fit.proportions.compute_log_prior(pi)
        | posterior.base.compute_log_prior(draw_indices)
        | nu_log_prior
    ):
        groups["log_prior"] = builder.make_scalar_dataset(log_prior)
    if (prior := posterior.draw_prior(draw_indices, fit.make_rng("prior"))) is not None:
        prior_pi = fit.proportions.draw_prior(len(draw_indices), fit.make_rng("prior pi"))
        prior_nu = None if nu_prior is None else nu_prior.draw(len(draw_indices), fit.make_rng("prior nu"))[:, None]
        groups["prior"] = builder.make_parameter_dataset(prior.mean, prior, prior_pi, prior_nu, {})
        rng = fit.make_rng("prior predictive")
        labels = sample_classes(prior_pi.T[:, None], rng.random(uniforms.shape))
        groups["prior_predictive"] = builder.make_predictive_dataset(prior, prior_nu, labels.T, rows.codes, rng)
    return xr.DataTree.from_dict(groups)

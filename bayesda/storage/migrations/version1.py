"""Upgrade a file of format version 1 (release 0.1.0) to a document of version 2. No other module reads that format.

Version 1 was a dump of that release's classes, so the attribute names of each `Record` are those in the file. What that
release took from its code instead of the file is frozen here: its constants, and the rules by which BayesianRDA rebuilt
some of its models after loading. They must not be updated to match the rest of the package.
"""

import json
from collections.abc import Callable
from types import SimpleNamespace as Record
from typing import Any

import h5py
import numpy as np
from scipy.special import chdtri, gammaln

from bayesda.priors.inverse_wishart import InverseWishart
from bayesda.priors.jeffreys import Jeffreys
from bayesda.priors.lkj import LKJ
from bayesda.priors.means import NormalMeans
from bayesda.priors.proportions import Dirichlet
from bayesda.priors.scales import LogNormal
from bayesda.statistics.sufficient_statistics import Statistics, rotate_to_principal_axes
from bayesda.storage.document import Document
from bayesda.storage.values import write_array, write_value
from bayesda.tables.columns import Columns
from bayesda.utils.arrays import Array

_PRIOR_CLASSES = {prior.__name__: prior for prior in (LKJ, LogNormal, InverseWishart, Jeffreys, NormalMeans, Dirichlet)}
_MONTE_CARLO_SETTINGS = {
    "probability_tolerance": 0.003,
    "class_tolerance": 0.0003,
    "score_tolerance": 0.02,
    "first_stage": 64,
    "least_last_stage": 0.3,
    "screen_nats": 8.0,
    "search_width": 0.15,
    "search_max_widths": 4.0,
    "search_tolerance": 0.1,
    "interval_draws": 1000,
    "typicality_draws": 200,
    "left_out_draws": 2000,
}


def upgrade(group: h5py.Group) -> Document:
    """Return the version 2 document of the model in the file's `bayesda` group."""
    description = json.loads(group.attrs["description"])
    fit = _decode(description["fit"], group)
    settings = fit.settings
    document = {
        "estimator": settings.kind,
        "parameters": {name: write_value(value) for name, value in _decode(description["parameters"], group).items()},
        "settings": None if settings.external else _convert_settings(settings),
        "classes": {
            "fitted": write_array(fit.labels),
            "all": write_array(fit.labels),
            "declared_order": None,
            "closed": False,
        },
        "columns": {
            "names": list(fit.columns.names),
            "named": fit.columns.named,
            "levels": [{"column": name, "levels": list(levels)} for name, levels in fit.columns.levels.items()],
            "empty": [],
        },
        "space": _convert_space(fit.space),
        "statistics": None if fit.moments is None else _convert_statistics(fit.moments, fit.space),
        "standardized_statistics": None
        if fit.data is None
        else _get_fields(fit.data, "counts", "means", "scatter", "feature_means"),
        "gross_errors": None,
        **_convert_proportions(fit),
        "posterior": _convert_posterior(fit),
    }
    if fit.space.basis is not None:
        _rotate_document_axes(document)
    return document


def _decode(encoded: Any, group: h5py.Group) -> Any:
    match encoded:
        case {"record": name, "fields": fields}:
            values = {key: _decode(value, group) for key, value in fields.items()}
            return _PRIOR_CLASSES[name](**values) if name in _PRIOR_CLASSES else Record(record=name, **values)
        case {"array": path}:
            return group[path][()]
        case {"values": values, "dtype": dtype, "shape": shape}:
            return np.array(values, dtype).reshape(shape)
        case {"mapping": pairs}:
            return {_decode(key, group): _decode(value, group) for key, value in pairs}
        case {"list": items}:
            return [_decode(item, group) for item in items]
        case {"tuple": items}:
            return tuple(_decode(item, group) for item in items)
    return encoded


def _get_fields(record: Record, *names: str) -> Document:
    return {name: getattr(record, name) for name in names}


def _convert_settings(settings: Record) -> Document:
    priors = _get_fields(settings, "covariance_prior", "mean_prior")
    values = _get_fields(settings, "proportion_prior", "priors", "sampler", "draws", "chains", "n_components")
    values |= (
        dict.fromkeys(priors) if settings.kind == "rda" else priors
    )  # RDA stored default priors but never used them
    return {name: write_value(value) for name, value in values.items()}


def _convert_space(space: Record) -> Document:
    kind = "dense" if space.basis is None else "projected"
    return {
        "kind": kind,
        "kept_columns": space.kept,
        "centre": space.centre,
        "scale": space.scale,
        "basis": space.basis,
    }


def _convert_statistics(old: Record, space: Record) -> Document:
    """Convert the statistics. For wide data, replace the factors, which were the training rows, by principal axes."""
    columns = Columns.from_count(old.means.shape[1])
    scale = np.full(len(columns), np.inf)
    scale[space.kept] = space.scale
    factors = rotate_to_principal_axes(
        Statistics(old.labels, old.counts, old.means, old.scatter, old.factors, columns), scale
    ).factors
    return {
        "counts": old.counts,
        "means": old.means,
        "scatter": old.scatter,
        "principal_axes": factors and list(factors),
    }


def _convert_proportions(fit: Record) -> Document:
    draws = getattr(fit.posterior, "pi", None)
    if fit.fixed_pi is not None:
        proportions = {"kind": "fixed", "probabilities": fit.fixed_pi}
    elif fit.settings.external:
        proportions = {"kind": "draws", "draws": draws}
    else:
        proportions = {
            "kind": "dirichlet",
            "concentration": fit.concentration,
            "counts": fit.moments.counts,
            "draws": draws,
        }
    posterior_counts = (
        np.mean(fit.posterior.pi, axis=0) if fit.moments is None else fit.moments.counts + fit.concentration
    )
    return {"class_shares": proportions, "training_shares": posterior_counts / posterior_counts.sum()}


def _convert_posterior(fit: Record) -> Document:
    old = fit.posterior
    if old.record == "Conjugate":
        distribution = _convert_distribution(old.family, old.model.shrinkage)
        posterior = {"kind": "conjugate", "prior": _convert_prior(fit), "normal_inverse_wishart": distribution}
    else:
        posterior = _convert_ensemble(old) if old.record == "Stack" else _convert_draws(fit)
    chain_length = len(old.draws.mean) // old.n_chains if old.record == "Sampled" else old.chain_length
    chains = {"n_chains": old.n_chains, "chain_length": chain_length, "seed": fit.settings.seed}
    return posterior | {"likelihood": {"kind": "gaussian"}, "monte_carlo": chains | _MONTE_CARLO_SETTINGS}


def _convert_prior(fit: Record) -> Document:
    model, covariance_prior, mean_prior = fit.posterior.model, fit.settings.covariance_prior, fit.settings.mean_prior
    is_means_prior_estimated = bool(model.means.kappa) and (mean_prior.center is None or mean_prior.strength is None)
    means = {
        "kind": "normal",
        "centre": model.means.centre,
        "kappa": model.means.kappa,
        "learned": is_means_prior_estimated,
    }
    covariance: Document = {"kind": "jeffreys"}
    if model.record == "LKJModel":
        if model.custom_sd is None:
            sd = {
                "kind": "log_normal",
                "log_median": model.log_median,
                "sigma": model.sigma,
                "learned": covariance_prior.sd.median is None,
            }
        else:
            sd = {"kind": "pymc", "name": model.custom_sd, "n_columns": len(fit.columns.names)}
            sd |= {"kept_columns": fit.space.kept, "scale": fit.space.scale}
        ridge = model.ridge[:, :, None] * np.eye(model.ridge.shape[1])  # it was added to the whole diagonal
        covariance = {"kind": "lkj", "eta": model.eta, "sd": sd, "ridge_share": covariance_prior.ridge, "ridge": ridge}
    elif model.shrinkage.all():
        is_estimated = covariance_prior.shrinkage is None or covariance_prior.sd is None
        covariance = {
            "kind": "inverse_wishart",
            "shrinkage": model.shrinkage,
            "variances": model.variance,
            "learned": is_estimated,
        }
    return {"covariance": covariance, "means": means}


def _convert_distribution(family: Record, shrinkage: Array | float) -> Document:
    return {
        "location": family.location,
        "kappa": family.strength,
        "n_obs": family.rows,
        "shrinkage": shrinkage * np.ones(len(family.rows)),
        "target": family.target,
        "axes": family.axes,
        "eigenvalues": family.eigenvalues,
        "n_features": family.dimension,
    }


def _convert_draws(fit: Record) -> Document:
    old = fit.posterior
    draws = {
        "mean_draws": old.draws.mean,
        "cholesky_draws": old.draws.root,
        "sample_stats": [{"name": name, "values": values} for name, values in old.sample_stats.items()],
        "least_ess": old.health.least_ess,
        "r_hat": old.health.r_hat,
        "divergent_share": old.health.diverged,
    }
    if old.model is None:
        return draws | {"kind": "plain_draws", "pi": old.pi}
    potential = None
    if old.target is not None:
        half_power, log_variance_mean, half_precision = old.target.prior
        potential = {
            "det_power": old.target.power,
            "scatter": old.target.scatter,
            "n_obs": old.target.rows,
            "variance_power": 2 * float(half_power[0]),
            "log_variance_mean": log_variance_mean,
            "log_variance_precision": 2 * float(half_precision[0]),
        }
    means = {"prior": _convert_prior(fit), "location": old.location, "kappa": old.strength}
    return draws | means | {"kind": "collapsed_draws", "potential": potential}


def _convert_ensemble(old: Record) -> Document:
    """Convert an ensemble. The file stores one family per distinct (warped, family index), in member order."""
    keys = dict.fromkeys((member.warped, member.family) for member in old.members)
    scoring = dict(zip(keys, old.families, strict=True))
    untransformed = _rebuild_untransformed_families(old.data)
    members = [
        {
            "weight": member.weight,
            "scoring": _convert_distribution(scoring[member.warped, member.family], member.shrinkage),
            "unskewed": member.warped,
            "tail_df": 4.0 if member.heavy else None,
            "inverse_temperature": member.temperature,
            "intercept": member.intercept,
            "untransformed": _convert_distribution(untransformed[member.family], member.shrinkage),
            "pooling": untransformed[member.family].pooling,
            "prior_kappa": untransformed[member.family].kappa,
        }
        for member in old.members
    ]
    transform = None
    if old.warp is not None:
        transform = dict(zip(("centre", "scale", "skew"), old.warp, strict=True)) | {
            "space": _convert_space(old.warped_space)
        }
    density = untransformed[-1]
    df = np.maximum(old.data.counts - 1, 0)
    shrinkage = np.array(
        [_estimate_shrinkage(density.eigenvalues[k], df[k], density.dimension) for k in range(len(df))]
    )
    return {
        "kind": "ensemble",
        "members": members,
        "yeo_johnson": transform,
        "log_training_shares": old.log_proportions,
        "class_densities": _convert_distribution(density, shrinkage),
    }


def _rotate_document_axes(document: Document) -> None:
    """Rotate the basis of wide data to axes that depend only on the statistics. The old basis came from the rows."""
    data, posterior = document["standardized_statistics"], document["posterior"]
    total = data["scatter"].sum(axis=0) + data["means"].T @ data["means"]
    rotation = np.eye(len(total))
    rotation[:-1, :-1] = np.linalg.eigh(total[:-1, :-1]).eigenvectors
    document["space"]["basis"] = rotation[:-1, :-1].T @ document["space"]["basis"]
    data["means"] = data["means"] @ rotation
    data["scatter"] = rotation.T @ data["scatter"] @ rotation
    distributions = [posterior.get("normal_inverse_wishart") or posterior["class_densities"]]
    distributions += [member[role] for member in posterior.get("members", []) for role in ("scoring", "untransformed")]
    rotated_axes = {
        id(distribution["axes"]): distribution["axes"] @ rotation for distribution in distributions
    }  # shared axes stay shared
    for distribution, axes in [
        (distribution, rotated_axes[id(distribution["axes"])]) for distribution in distributions
    ]:
        distribution.update(axes=axes, location=distribution["location"] @ rotation)


# The computations that release 0.1.0 ran after loading a BayesianRDA. `ensemble/candidates.py` and
# `empirical_bayes/shrinkage.py` explain the formulas and constants.


def _rebuild_untransformed_families(data: Record) -> list[Record]:
    """Recompute the four covariance structures on the untransformed features."""
    p = data.feature_means.shape[1]
    estimated_kappa = _estimate_kappa(data, p)
    families = []
    for pooling, has_class_target in ((1.0, False), (0.25, True), (0.0, True), (0.0, False)):
        kappa = min(estimated_kappa, 1e-3) if has_class_target else estimated_kappa
        data_weight = data.counts / (data.counts + kappa)
        prior_deviations = np.sqrt(kappa * data_weight)[:, None] * data.means
        scatter, row_counts = (
            per_class.sum(axis=0, keepdims=True)
            if pooling == 1
            else (1 - pooling) * per_class + pooling * per_class.sum(axis=0)
            for per_class in (data.scatter + prior_deviations[:, :, None] * prior_deviations[:, None, :], data.counts)
        )
        target = (
            _compute_class_target(scatter, row_counts[:, None], p) if has_class_target else np.ones(scatter.shape[:2])
        )
        inverse_sd = target**-0.5
        eigenvalues, vectors = np.linalg.eigh(scatter * inverse_sd[:, :, None] * inverse_sd[:, None, :])
        family = Record(pooling=pooling, kappa=kappa, target=target, rows=row_counts, dimension=p)
        family.location = data_weight[:, None] * data.means
        family.strength = data.counts + kappa
        family.axes = np.ascontiguousarray(vectors.mT * inverse_sd[:, None, :])
        family.eigenvalues = np.maximum(eigenvalues, 0)
        families.append(family)
    return families


def _compute_class_target(scatter: Array, n: Array, p: int) -> Array:
    variances = np.einsum("kjj->kj", scatter) / np.maximum(n - 1, 1)
    average = variances.sum(axis=1, keepdims=True) / p
    if p > scatter.shape[-1]:
        return np.repeat((n * average + 3) / (n + 3), scatter.shape[-1], axis=1)
    return (n * variances + 2 * np.maximum(average, 1e-12) ** (n / (n + 3))) / (n + 2)


def _compute_grid_mean(log_density: Callable[[Array], Array], low: float, high: float) -> float:
    for _ in range(5):
        grid = low + (high - low) * np.linspace(0, 1, 25)
        values = log_density(grid)
        peak = np.flatnonzero(values > values.max() - 12)
        if len(peak) > 6:
            break
        low, high = grid[max(peak[0] - 1, 0)], grid[min(peak[-1] + 1, 24)]
    weights = np.exp(values - values.max())
    return float(weights @ grid / weights.sum())


def _estimate_shrinkage(eigenvalues: Array, df: float, p: int) -> float:
    eigenvalues = np.sort(eigenvalues)[::-1][: int(np.ceil(df - 1e-9))]
    is_positive = eigenvalues > 1e-10 * eigenvalues.max(initial=0)
    if 0 < (rank := int(is_positive.sum())) < 0.75 * min(df - 1, p):
        return _estimate_shrinkage(eigenvalues[is_positive] * rank / df, rank, p) * df / rank
    eigenvalues = np.where(is_positive, eigenvalues, 0.01 * min(1, eigenvalues.sum() / max(df * p, 1) or 1))
    df = df if df >= p else np.ceil(df - 1e-9)
    offsets = np.arange(min(p, int(df))) + 2

    def log_density(log_lam: Array) -> Array:
        lam = np.exp(log_lam)[:, None]
        gammas = (gammaln((lam + offsets + max(p, df)) / 2) - gammaln((lam + offsets) / 2)).sum(axis=1)
        log_det = ((lam + p + 1 + df) * np.log1p(eigenvalues / lam)).sum(axis=1)
        return gammas - (df * p * log_lam + log_det) / 2 - (log_lam - np.log(p)) ** 2 / 18

    return float(np.exp(_compute_grid_mean(log_density, -30, 18)))


def _estimate_kappa(data: Record, p: int) -> float:
    counts, n_classes = data.counts, len(data.counts)
    class_df = np.maximum(counts - 1, 0)
    eigenvalues, vectors = np.linalg.eigh(data.scatter.sum(axis=0))
    lam = _estimate_shrinkage(eigenvalues, float(class_df.sum()), p)
    whitened = data.means @ vectors / np.sqrt(lam + np.maximum(eigenvalues, 0))
    if whitened.shape[1] > n_classes:
        whitened = np.linalg.qr(whitened.T, mode="r").T

    def compute_precisions(log_kappa: Array) -> Array:
        return counts / (1 + counts / np.exp(log_kappa)[:, None])

    def log_density(log_kappa: Array) -> Array:
        w = compute_precisions(log_kappa)
        log_det = np.linalg.slogdet(np.eye(whitened.shape[1]) + (whitened.T * w[:, None]) @ whitened).logabsdet
        normalizer = p * (n_classes - 1) / n_classes * np.log(w / counts).sum(axis=1)
        hyperprior = log_kappa / 2 - np.logaddexp(log_kappa, np.log(counts.mean()))
        return (normalizer - (lam + p + class_df.sum() + n_classes) * log_det) / 2 + hyperprior

    high = np.log(counts.max()) + 8
    sums_of_squares = np.einsum("kjj->kj", data.scatter)
    variances = np.where(sums_of_squares > 0, sums_of_squares / np.maximum(class_df, 1)[:, None], 1)
    offsets = data.feature_means**2 if p > data.means.shape[1] else data.means**2 / variances
    grid = np.linspace(-80, high, 90)
    added_scatter = (compute_precisions(grid) @ offsets).max(axis=1)
    cap = np.interp(np.log(chdtri(n_classes - 1, 0.01 / p)), np.log(added_scatter + 1e-300), grid)
    return float(np.exp(min(_compute_grid_mean(log_density, -40, high), cap)))

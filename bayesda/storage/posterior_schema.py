"""The document section for the posterior. See `schema.py`."""

from functools import partial

import numpy as np

from bayesda.distributions.categorical_regression import CategoricalRegression
from bayesda.distributions.conditional_means import ConditionalMeans
from bayesda.distributions.covariance_potential import CovariancePotential
from bayesda.distributions.gaussian import GaussianDraws
from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart
from bayesda.ensemble.descriptive_models import AveragedPosterior, DescriptiveModel
from bayesda.ensemble.members import ConjugateMemberPredictive, Member, PowerTransform
from bayesda.ensemble.predictive import EnsemblePredictive
from bayesda.ensemble.yeo_johnson import YeoJohnson
from bayesda.posterior.base import BasePosterior
from bayesda.posterior.conjugate import ConjugatePosterior
from bayesda.posterior.monte_carlo import MonteCarlo
from bayesda.posterior.parameters import MissingValueCorrection, ParameterPosterior, StudentTCorrection
from bayesda.posterior.sampled import SampledPosterior
from bayesda.predictive.base import Predictive
from bayesda.predictive.construction import build_predictive
from bayesda.predictive.custom_model import CustomModelPredictive
from bayesda.samplers.diagnostics import Diagnostics, SamplerRun
from bayesda.statistics.feature_space import DenseSpace, FeatureSpace, ProjectedSpace, StandardizedStatistics
from bayesda.storage.categorical_schema import (
    read_categorical_regression,
    read_score_terms,
    write_categorical_regression,
    write_score_terms,
)
from bayesda.storage.custom_model_schema import RebuildInputs, read_custom_model, write_custom_model
from bayesda.storage.document import Document, write_kind
from bayesda.storage.prior_schema import read_basis, read_prior, write_basis, write_prior
from bayesda.tables.columns import Columns
from bayesda.utils.arrays import Array

# Keys in the file, which are also the field names of `MonteCarlo`.
# The field of `MonteCarlo` for each key in a file.
_MONTE_CARLO_FIELDS = {
    "n_chains": "n_chains",
    "chain_length": "chain_length",
    "seed": "seed",
    "probability_tolerance": "probability_tolerance",
    "class_tolerance": "class_tolerance",
    "score_tolerance": "score_tolerance",
    "first_stage": "first_stage_draw_count",
    "least_last_stage": "min_last_stage_fraction",
    "screen_nats": "max_log_joint_deficit",
    "search_width": "search_width",
    "search_max_widths": "search_max_widths",
    "search_tolerance": "search_tolerance",
    "scale_search_steps": "scale_search_steps",
    "interval_draws": "interval_draws",
    "typicality_draws": "typicality_draws",
    "left_out_draws": "left_out_draws",
    "far_variance": "fallback_variance",
    "tight_rows": "min_concentrated_rows",
    "tight_variance": "max_shared_variance",
    "tight_own_variance": "max_per_class_variance",
}


# Spaces


def write_space(space: FeatureSpace) -> Document:
    """Serialize a feature space."""
    return {"kept_columns": space.column_indices, "centre": space.center, "scale": space.scale} | write_kind(space)


@write_kind.register
def _(space: DenseSpace) -> Document:
    return {"kind": "dense"}


@write_kind.register
def _(space: ProjectedSpace) -> Document:
    return {"kind": "projected", "basis": space.basis}


def read_space(section: Document) -> FeatureSpace:
    """Invert `write_space`."""
    standardization = (section["kept_columns"], section["centre"], section["scale"])
    return (
        DenseSpace(*standardization)
        if section["kind"] == "dense"
        else ProjectedSpace(*standardization, section["basis"])
    )


# Distributions


def write_normal_inverse_wishart(distribution: NormalInverseWishart) -> Document:
    """Serialize a normal-inverse-Wishart distribution."""
    return {
        "location": distribution.location,
        "kappa": distribution.kappa,
        "n_obs": distribution.n_obs,
        "shrinkage": distribution.shrinkage,
        "target": distribution.target,
        "axes": distribution.axes,
        "eigenvalues": distribution.eigenvalues,
        "n_features": distribution.n_features,
    }


def read_normal_inverse_wishart(section: Document) -> NormalInverseWishart:
    """Invert `write_normal_inverse_wishart`."""
    return NormalInverseWishart(
        location=section["location"],
        kappa=section["kappa"],
        n_obs=section["n_obs"],
        shrinkage=section["shrinkage"],
        target=section["target"],
        axes=section["axes"],
        eigenvalues=section["eigenvalues"],
        n_features=section["n_features"],
    )


def _write_potential(potential: CovariancePotential) -> Document:
    return {
        "det_power": potential.det_power,
        "scatter": potential.scatter,
        "n_obs": potential.n_obs,
        "variance_power": potential.variance_power,
        "tilt": potential.tilt,
        "log_variance_mean": potential.log_variance_mean,
        "log_variance_precision": potential.log_variance_precision,
        "basis": write_basis(potential.basis),
    }


def _read_potential(section: Document) -> CovariancePotential:
    return CovariancePotential(
        det_power=section["det_power"],
        scatter=section["scatter"],
        n_obs=section["n_obs"],
        variance_power=section["variance_power"],
        tilt=section["tilt"],
        log_variance_mean=section["log_variance_mean"],
        log_variance_precision=section["log_variance_precision"],
        basis=read_basis(section["basis"]),
    )


# Posteriors


def write_posterior(posterior: ParameterPosterior, predictive: Predictive) -> Document:
    """Return the section for `posterior`, and for any fields of `predictive` that it does not determine."""
    base, correction = posterior.base, posterior.missing_value_correction
    section = write_kind(predictive if isinstance(predictive, EnsemblePredictive | CustomModelPredictive) else base)
    likelihood: Document = {"kind": "own" if isinstance(predictive, CustomModelPredictive) else "gaussian"}
    if posterior.nu is not None:
        likelihood = {"kind": "student_t", "nu": posterior.nu, "by_em": None}
    if (student_t_correction := posterior.student_t_correction) is not None:
        multipliers = student_t_correction.covariance_multipliers
        likelihood["by_em"] = {
            "law": write_normal_inverse_wishart(student_t_correction.distribution),
            "nu": student_t_correction.nu_estimate,
            "sizes": multipliers,
        }
    return section | {
        "likelihood": likelihood,
        "monte_carlo": {key: getattr(base.monte_carlo, field) for key, field in _MONTE_CARLO_FIELDS.items()},
        "levels": posterior.categorical_regression and write_categorical_regression(posterior.categorical_regression),
        "gap_doubt": correction
        and {"mean_factor": correction.mean_factor, "scale_doubt": correction.log_variance_correction},
    }


def read_posterior(
    section: Document, standardized: StandardizedStatistics | None
) -> tuple[ParameterPosterior, Predictive]:
    """Invert `write_posterior`, given the model's `standardized` statistics."""
    regression = None if section["levels"] is None else read_categorical_regression(section["levels"])
    correction = None
    if (entry := section["gap_doubt"]) is not None:
        correction = MissingValueCorrection(entry["mean_factor"], entry["scale_doubt"])
    if section["kind"] == "ensemble" and standardized is not None:
        ensemble = _read_ensemble(section, regression, standardized)
        return ParameterPosterior(ensemble.posterior, None, regression, correction), ensemble
    nu = student_t_correction = None
    if (likelihood := section["likelihood"])["kind"] != "gaussian":
        if (entry := likelihood["by_em"]) is None:
            nu = likelihood["nu"]
        else:
            student_t_correction = StudentTCorrection(
                read_normal_inverse_wishart(entry["law"]), entry["nu"], likelihood["nu"], entry["sizes"]
            )
    posterior = ParameterPosterior(_read_base(section, nu), student_t_correction, regression, correction)
    return posterior, build_predictive(posterior)


def read_custom_posterior(
    section: Document, columns: Columns, labels: Array, rebuild_inputs: RebuildInputs
) -> tuple[ParameterPosterior, Predictive]:
    """Invert `write_posterior` for a `PyMCClassifier`."""
    predictive = read_custom_model(
        section, _read_run(section), _read_monte_carlo(section), columns, labels, rebuild_inputs
    )
    return ParameterPosterior(predictive.posterior), predictive


def _read_monte_carlo(section: Document) -> MonteCarlo:
    return MonteCarlo(**{field: section["monte_carlo"][key] for key, field in _MONTE_CARLO_FIELDS.items()})


def _read_base(section: Document, nu: Array | None) -> BasePosterior:
    kind, monte_carlo = section["kind"], _read_monte_carlo(section)
    if kind == "conjugate":
        return ConjugatePosterior(
            prior=read_prior(section["prior"]),
            distribution=read_normal_inverse_wishart(section["normal_inverse_wishart"]),
            log_variance_correction=section["scale_doubt"],
            monte_carlo=monte_carlo,
        )
    if kind not in ("plain_draws", "collapsed_draws", "augmented_draws"):
        raise KeyError(kind)
    draws = GaussianDraws(section["mean_draws"], section["cholesky_draws"])
    make_posterior = partial(SampledPosterior, draws=draws, nu=nu, run=_read_run(section), monte_carlo=monte_carlo)
    if kind == "plain_draws":
        return make_posterior(means=ConditionalMeans.from_draws(draws.mean), pi=section["pi"])
    return make_posterior(
        prior=read_prior(section["prior"]),
        means=ConditionalMeans(section["location"], section["kappa"], section["residual"]),
        hyperparameters=section["hyperparameters"],
        potential=None if section["potential"] is None else _read_potential(section["potential"]),
        is_augmented=kind == "augmented_draws",
    )


@write_kind.register
def _(posterior: ConjugatePosterior) -> Document:
    return {
        "kind": "conjugate",
        "prior": write_prior(posterior.require_prior()),
        "normal_inverse_wishart": write_normal_inverse_wishart(posterior.distribution),
        "scale_doubt": posterior.log_variance_correction,
    }


@write_kind.register
def _(posterior: SampledPosterior) -> Document:
    draws = {"mean_draws": posterior.draws.mean, "cholesky_draws": posterior.draws.factor} | _write_run(posterior.run)
    if posterior.prior is None:
        return {"kind": "plain_draws", **draws, "pi": posterior.pi}
    return {
        "kind": "augmented_draws" if posterior.is_augmented else "collapsed_draws",
        **draws,
        "prior": write_prior(posterior.prior),
        "hyperparameters": posterior.hyperparameters,
        "location": posterior.means.location,
        "kappa": posterior.means.kappa,
        "residual": posterior.means.residual,
        "potential": posterior.potential and _write_potential(posterior.potential),
    }


@write_kind.register
def _(predictive: CustomModelPredictive) -> Document:
    return write_custom_model(predictive) | _write_run(predictive.posterior.run)


def _write_run(run: SamplerRun | None) -> Document:
    assert run is not None
    return {
        "sample_stats": [{"name": name, "values": values} for name, values in run.sample_stats.items()],
        "least_ess": run.diagnostics.min_bulk_ess,
        "min_tail_ess": run.diagnostics.min_tail_ess,
        "r_hat": run.diagnostics.r_hat,
        "divergent_share": run.diagnostics.divergent_fraction,
        "ess_limit": run.diagnostics.ess_limit,
        "r_hat_limit": run.diagnostics.r_hat_limit,
    }


def _read_run(section: Document) -> SamplerRun:
    sample_stats = {entry["name"]: entry["values"] for entry in section["sample_stats"]}
    keys = ("least_ess", "min_tail_ess", "r_hat", "divergent_share", "ess_limit", "r_hat_limit")
    return SamplerRun(sample_stats, Diagnostics(*(section[key] for key in keys)))


@write_kind.register
def _(ensemble: EnsemblePredictive) -> Document:
    return {
        "kind": "ensemble",
        "members": [_write_member(member) for member in ensemble.members],
        "descriptions": [
            {
                "weight": model.weight,
                "law": write_normal_inverse_wishart(model.distribution),
                "scale_doubt": model.log_variance_correction,
                "prior_kappa": model.kappa_0,
            }
            for model in ensemble.posterior.descriptions
        ],
        "yeo_johnson": None if ensemble.power_transform is None else _write_power_transform(ensemble.power_transform),
        "evidence": write_score_terms(ensemble.score_terms),
        "usual_observed": ensemble.mean_observed_count,
        "wild_beyond": ensemble.outlier_bounds,
        "log_training_shares": ensemble.log_training_proportions,
        "class_densities": write_normal_inverse_wishart(ensemble.class_densities),
    }


def _read_ensemble(
    section: Document, regression: CategoricalRegression | None, standardized: StandardizedStatistics
) -> EnsemblePredictive:
    score_terms, monte_carlo = read_score_terms(section["evidence"], regression), _read_monte_carlo(section)
    descriptions = tuple(
        DescriptiveModel(
            weight=entry["weight"],
            distribution=read_normal_inverse_wishart(entry["law"]),
            log_variance_correction=entry["scale_doubt"],
            kappa_0=entry["prior_kappa"],
        )
        for entry in section["descriptions"]
    )
    return EnsemblePredictive(
        posterior=AveragedPosterior(
            descriptions=descriptions, data=score_terms.select_numeric_statistics(standardized), monte_carlo=monte_carlo
        ),
        members=tuple(map(_read_member, section["members"])),
        power_transform=None if section["yeo_johnson"] is None else _read_power_transform(section["yeo_johnson"]),
        log_training_proportions=section["log_training_shares"],
        class_densities=read_normal_inverse_wishart(section["class_densities"]),
        score_terms=score_terms,
        mean_observed_count=section["usual_observed"],
        outlier_bounds=section["wild_beyond"],
    )


@write_kind.register
def _(predictive: ConjugateMemberPredictive) -> Document:
    return {
        "scoring": write_normal_inverse_wishart(predictive.distribution),
        "tail_df": predictive.tail_df,
        "counts": predictive.counts,
    }


def _write_member(member: Member) -> Document:
    return {
        "weight": member.weight,
        **write_kind(member.predictive),
        "unskewed": member.is_transformed,
        "inverse_temperature": member.inverse_temperature,
        "term_weights": member.term_weights.tolist(),
        "intercept": member.intercept,
        "pooling": member.pooling,
    }


def _read_member(section: Document) -> Member:
    return Member(
        weight=section["weight"],
        predictive=ConjugateMemberPredictive(
            read_normal_inverse_wishart(section["scoring"]), section["tail_df"], section["counts"]
        ),
        is_transformed=section["unskewed"],
        inverse_temperature=section["inverse_temperature"],
        term_weights=np.array(section["term_weights"], float),
        intercept=section["intercept"],
        pooling=section["pooling"],
    )


def _write_power_transform(power_transform: PowerTransform) -> Document:
    transform = power_transform.transform
    return {
        "centre": transform.center,
        "scale": transform.scale,
        "skew": transform.skew,
        "space": write_space(power_transform.space),
    }


def _read_power_transform(section: Document) -> PowerTransform:
    return PowerTransform(
        YeoJohnson(section["centre"], section["scale"], section["skew"]), read_space(section["space"])
    )

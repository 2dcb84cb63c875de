"""The document section for the priors. See `schema.py`."""

from bayesda.distributions.covariance_potential import Basis
from bayesda.empirical_bayes.center_errors import CenterError, MatrixNormalError, SpikeAndSlabError
from bayesda.empirical_bayes.pooling import Pooling
from bayesda.priors.base import CovariancePrior
from bayesda.priors.horseshoe import HorseshoePrior
from bayesda.priors.inverse_wishart import InverseWishartPrior
from bayesda.priors.jeffreys import JeffreysPrior
from bayesda.priors.joint import JointPrior
from bayesda.priors.lkj import LKJPrior
from bayesda.priors.means import MeansPrior, NormalMeansPrior
from bayesda.priors.scales import LogNormalScales, PyMCScales, Scales, get_distribution_name
from bayesda.priors.student_t import DegreesOfFreedomPrior
from bayesda.storage.document import Document, write_kind

# Keys in the file, and the fields of `DegreesOfFreedomPrior` that they store.
_NU_PRIOR_FIELDS = {"given": "fixed_nu", "shape": "shape", "rate": "rate", "least": "min_nu"}
_POOLING_FIELDS = ("weight", "sizes", "scatter", "df")


def write_prior(prior: JointPrior) -> Document:
    """Serialize the priors on the covariances, the means and, for a Student-t likelihood, nu."""
    degrees_of_freedom = prior.degrees_of_freedom and {
        key: getattr(prior.degrees_of_freedom, field) for key, field in _NU_PRIOR_FIELDS.items()
    }
    return {"covariance": write_kind(prior.covariance), "means": write_kind(prior.means), "tails": degrees_of_freedom}


def read_prior(section: Document) -> JointPrior:
    """Invert `write_prior`."""
    degrees_of_freedom = section["tails"] and DegreesOfFreedomPrior(
        **{field: section["tails"][key] for key, field in _NU_PRIOR_FIELDS.items()}
    )
    return JointPrior(
        _read_covariance_prior(section["covariance"]), _read_means_prior(section["means"]), degrees_of_freedom
    )


def write_basis(basis: Basis | None) -> Document | None:
    """Serialize the basis of an LKJ prior, which is None for the identity."""
    return None if basis is None or basis.is_identity else {"normals": basis.normals}


def read_basis(section: Document | None) -> Basis | None:
    """Invert `write_basis`."""
    return None if section is None else Basis(section["normals"])


@write_kind.register
def _(prior: NormalMeansPrior) -> Document:
    return {
        "kind": "normal",
        "centre": prior.center,
        "kappa": prior.kappa_0,
        "learned": prior.is_estimated,
        "center_errors": [write_kind(error) for error in prior.center_errors],
    }


@write_kind.register
def _(error: MatrixNormalError) -> Document:
    factors = {"class_factor": error.class_factor, "axis_factor": error.axis_factor}
    return {"kind": "matrix_normal", **factors, "null_sd": error.null_sd}


@write_kind.register
def _(error: SpikeAndSlabError) -> Document:
    features = {"axes": error.axes, "probabilities": error.probabilities}
    return {"kind": "spike_and_slab", **features, "shifts": error.shifts, "sd": error.sd}


def _read_center_error(section: Document) -> CenterError:
    if section["kind"] == "matrix_normal":
        return MatrixNormalError(section["class_factor"], section["axis_factor"], section["null_sd"])
    return SpikeAndSlabError(
        axes=section["axes"], probabilities=section["probabilities"], shifts=section["shifts"], sd=section["sd"]
    )


@write_kind.register
def _(prior: HorseshoePrior) -> Document:
    return {
        "kind": "horseshoe",
        "directions": prior.directions,
        "scale": prior.scale,
        "is_scale_sampled": prior.is_scale_sampled,
        "kappa": prior.kappa_0,
        "tail_df": prior.tail_df,
        "centre_sd": prior.center_sd,
    }


def _read_means_prior(section: Document) -> MeansPrior:
    if section["kind"] == "normal":
        return NormalMeansPrior(
            center=section["centre"],
            kappa_0=section["kappa"],
            is_estimated=section["learned"],
            center_errors=tuple(map(_read_center_error, section["center_errors"])),
        )
    return HorseshoePrior(
        directions=section["directions"],
        scale=section["scale"],
        is_scale_sampled=section["is_scale_sampled"],
        kappa_0=section["kappa"],
        tail_df=section["tail_df"],
        center_sd=section["centre_sd"],
    )


@write_kind.register
def _(prior: LKJPrior) -> Document:
    return {
        "kind": "lkj",
        "eta": prior.eta,
        "learned_eta": prior.is_eta_estimated,
        "tilt": prior.tilt,
        "sd": write_kind(prior.scales),
        "ridge_share": prior.ridge_fraction,
        "ridge": prior.ridge,
        "basis": write_basis(prior.basis),
        "pooling": prior.pooling and {key: getattr(prior.pooling, key) for key in _POOLING_FIELDS},
    }


@write_kind.register
def _(prior: InverseWishartPrior) -> Document:
    return {
        "kind": "inverse_wishart",
        "shrinkage": prior.shrinkage,
        "variances": prior.variances,
        "pooling": prior.pooling,
        "inflation": prior.inflation,
        "borrowed_scatter": prior.borrowed_scatter,
        "borrowed_df": prior.borrowed_df,
        "learned": prior.is_estimated,
    }


@write_kind.register
def _(prior: JeffreysPrior) -> Document:
    return {"kind": "jeffreys"}


def _read_covariance_prior(section: Document) -> CovariancePrior:
    match section["kind"]:
        case "lkj":
            return LKJPrior(
                eta=section["eta"],
                is_eta_estimated=section["learned_eta"],
                scales=_read_scales(section["sd"]),
                ridge_fraction=section["ridge_share"],
                ridge=section["ridge"],
                tilt=section["tilt"],
                basis=read_basis(section["basis"]) or Basis.identity(section["ridge"].shape[-1]),
                pooling=section["pooling"] and Pooling(**{key: section["pooling"][key] for key in _POOLING_FIELDS}),
            )
        case "inverse_wishart":
            return InverseWishartPrior(
                shrinkage=section["shrinkage"],
                variances=section["variances"],
                is_from_data=section["learned"],
                pooling=section["pooling"],
                inflation=section["inflation"],
                borrowed_scatter=section["borrowed_scatter"],
                borrowed_df=section["borrowed_df"],
            )
        case "jeffreys":
            return JeffreysPrior()
    raise KeyError(section["kind"])


@write_kind.register
def _(scales: LogNormalScales) -> Document:
    return {
        "kind": "log_normal",
        "log_median": scales.log_median,
        "sigma": scales.sigma,
        "learned": scales.is_estimated,
    }


@write_kind.register
def _(scales: PyMCScales) -> Document:
    columns = {"n_columns": scales.n_columns, "kept_columns": scales.column_indices, "scale": scales.scale}
    return {"kind": "pymc", "name": get_distribution_name(scales.distribution), **columns}


def _read_scales(section: Document) -> Scales:
    if section["kind"] == "log_normal":
        return LogNormalScales(
            log_median=section["log_median"], sigma=section["sigma"], is_estimated=section["learned"]
        )
    return PyMCScales(
        distribution=section["name"],
        n_columns=section["n_columns"],
        column_indices=section["kept_columns"],
        scale=section["scale"],
    )

"""Serialize a model to a document and back. Its posterior is handled by `posterior_schema.py`.

The keys are explicit strings, and each `write_` function has a matching `read_` function. Renaming a field therefore
changes one line in each, and does not change the file format.
"""

from dataclasses import dataclass
from typing import Any

from bayesda.dataset.outliers import OutlierReplacement
from bayesda.dataset.replicates import Replicates
from bayesda.inference.config import FitConfig
from bayesda.inference.fit import Assessment, Fit
from bayesda.plan import InferencePlan
from bayesda.predictive.typicality import HeldOutTypicality
from bayesda.priors.proportions import ClassProportions, DirichletProportions, FixedProportions, SampledProportions
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.statistics.sufficient_statistics import (
    MissingValueStatistics,
    ObservedMoments,
    Statistics,
    StudentTStatistics,
)
from bayesda.statistics.weights import ClassWeight, WeightSums
from bayesda.storage.custom_model_schema import RebuildInputs
from bayesda.storage.document import Document
from bayesda.storage.posterior_schema import (
    read_custom_posterior,
    read_normal_inverse_wishart,
    read_posterior,
    read_space,
    write_normal_inverse_wishart,
    write_posterior,
    write_space,
)
from bayesda.storage.values import read_array, read_value, write_array, write_value
from bayesda.tables.classes import Classes
from bayesda.tables.columns import Columns
from bayesda.utils.arrays import Array
from bayesda.validation.assumptions import AssumptionViolations, ReplicationSums

# The estimators' arguments, with their values at the time of fitting.
_CONFIG_KEYS = (
    "covariance_prior",
    "mean_prior",
    "proportion_prior",
    "likelihood",
    "priors",
    "sampler",
    "draws",
    "chains",
    "n_components",
    "target_accept",
)


@dataclass(frozen=True)
class SavedModel:
    """The kind of estimator ("lda", "qda", "rda" or "pymc"), its arguments, and its fit."""

    estimator: str
    parameters: dict[str, Any]
    fit: Fit


def write_model(model: SavedModel) -> Document:
    """Serialize `model` to a document."""
    fit = model.fit
    return {
        "estimator": model.estimator,
        "parameters": {name: write_value(value) for name, value in model.parameters.items()},
        "settings": None
        if fit.config is None
        else {name: write_value(getattr(fit.config, name)) for name in _CONFIG_KEYS},
        "plan": _write_plan(fit.plan),
        "classes": {
            "fitted": write_array(fit.labels),
            "all": write_array(fit.classes.labels),
            "declared_order": write_value(fit.classes.declared_order),
            "closed": fit.classes.is_closed,
        },
        "columns": _write_columns(fit.columns),
        "space": write_space(fit.space),
        "statistics": None if fit.statistics is None else _write_statistics(fit.statistics),
        "standardized_statistics": None if fit.standardized is None else _write_standardized(fit.standardized),
        "gross_errors": None
        if fit.outlier_replacement is None
        else _write_outlier_replacement(fit.outlier_replacement),
        "replicates": None if fit.replicates is None else _write_replicates(fit.replicates),
        "weight_sums": None if fit.weight_sums is None else _write_weight_sums(fit.weight_sums, fit.labels),
        "assessment": _write_assessment(fit.assessment, fit.labels),
        "class_shares": _write_proportions(fit.proportions),
        "training_shares": fit.training_proportions,
        "posterior": write_posterior(fit.posterior, fit.predictive),
    }


def read_model(document: Document, rebuild_inputs: RebuildInputs) -> SavedModel:
    """Invert `write_model`. Only a PyMCClassifier uses `rebuild_inputs`."""
    classes = document["classes"]
    labels = read_array(classes["fitted"])
    columns = _read_columns(document["columns"])
    standardized = _read_standardized(document["standardized_statistics"])
    parameters = {name: read_value(value) for name, value in document["parameters"].items()}
    if document["estimator"] == "pymc":
        posterior, predictive = read_custom_posterior(document["posterior"], columns, labels, rebuild_inputs)
        parameters["build"] = rebuild_inputs.build
    else:
        posterior, predictive = read_posterior(document["posterior"], standardized)
    config = None
    if (settings := document["settings"]) is not None:
        arguments = {name: read_value(settings[name]) for name in _CONFIG_KEYS}
        config = FitConfig(
            kind=document["estimator"], seed=posterior.monte_carlo.seed, build=parameters.get("build"), **arguments
        )
    fit = Fit(
        labels=labels,
        classes=Classes(read_array(classes["all"]), read_value(classes["declared_order"]), classes["closed"]),
        columns=columns,
        space=read_space(document["space"]),
        posterior=posterior,
        predictive=predictive,
        proportions=_read_proportions(document["class_shares"]),
        training_proportions=document["training_shares"],
        statistics=_read_statistics(document["statistics"], labels, columns),
        standardized=standardized,
        outlier_replacement=_read_outlier_replacement(document["gross_errors"]),
        replicates=_read_replicates(document["replicates"]),
        weight_sums=_read_weight_sums(document["weight_sums"], labels),
        assessment=_read_assessment(document["assessment"], labels),
        plan=_read_plan(document["plan"]),
        config=config,
    )
    return SavedModel(document["estimator"], parameters, fit)


def _write_plan(plan: InferencePlan) -> Document:
    return {
        "algorithm": plan.algorithm,
        "missing_values": plan.missing_values,
        "student_t_weights": plan.student_t_weights,
    }


def _read_plan(section: Document) -> InferencePlan:
    return InferencePlan(section["algorithm"], section["missing_values"], section["student_t_weights"])


def _write_columns(columns: Columns) -> Document:
    return {
        "names": list(columns.input_names),
        "named": columns.has_names,
        "levels": [{"column": name, "levels": list(levels)} for name, levels in columns.levels.items()],
        "text": list(columns.text_names),
        "empty": list(columns.empty_names),
        "dummies": [{"column": name, "values": list(values)} for name, values in columns.binary_values.items()],
        "orders": [{"column": name, "levels": list(order)} for name, order in columns.level_orders.items()],
    }


def _read_columns(section: Document) -> Columns:
    levels = {entry["column"]: tuple(entry["levels"]) for entry in section["levels"]}
    binary_values = {entry["column"]: tuple(entry["values"]) for entry in section["dummies"]}
    return Columns(
        tuple(section["names"]),
        section["named"],
        levels,
        tuple(section["empty"]),
        binary_values,
        tuple(section["text"]),
        {entry["column"]: tuple(entry["levels"]) for entry in section["orders"]},
    )


def _write_statistics(statistics: Statistics) -> Document:
    return {
        "counts": statistics.counts,
        "means": statistics.means,
        "scatter": statistics.scatter,
        "principal_axes": None if statistics.factors is None else list(statistics.factors),
        "gaps": None if statistics.missing is None else _write_missing_statistics(statistics.missing),
        "tails": None if statistics.student_t is None else _write_student_t_statistics(statistics.student_t),
    }


def _write_student_t_statistics(student_t: StudentTStatistics) -> Document:
    return {
        "nu": student_t.nu,
        "nu_doubt": student_t.log_nu_variance,
        "undiscounted": _write_statistics(student_t.undiscounted),
    }


def _write_missing_statistics(missing: MissingValueStatistics) -> Document:
    return {
        "observed_counts": missing.observed.counts,
        "observed_means": missing.observed.means,
        "observed_squares": missing.observed.sums_of_squares,
        "imputed_scatter": missing.imputed_scatter,
        "redundant": missing.is_redundant.astype(int),
        "most_shrinkage": missing.max_shrinkage,
        "has_factor_target": missing.has_factor_target,
    }


def _read_missing_statistics(section: Document | None) -> MissingValueStatistics | None:
    if section is None:
        return None
    observed = ObservedMoments(section["observed_counts"], section["observed_means"], section["observed_squares"])
    return MissingValueStatistics(
        observed,
        section["imputed_scatter"],
        section["redundant"].astype(bool),
        section["most_shrinkage"],
        section["has_factor_target"],
    )


def _read_statistics(section: Document | None, labels: Array, columns: Columns) -> Statistics | None:
    if section is None:
        return None
    factors = None if section["principal_axes"] is None else tuple(section["principal_axes"])
    student_t = None
    if (entry := section["tails"]) is not None and (
        unweighted := _read_statistics(entry["undiscounted"], labels, columns)
    ):
        student_t = StudentTStatistics(entry["nu"], entry["nu_doubt"], unweighted)
    missing = _read_missing_statistics(section["gaps"])
    return Statistics(
        labels, section["counts"], section["means"], section["scatter"], factors, columns, missing, student_t
    )


def _write_standardized(standardized: StandardizedStatistics) -> Document:
    return {
        "counts": standardized.counts,
        "means": standardized.means,
        "scatter": standardized.scatter,
        "feature_means": standardized.feature_means,
    }


def _read_standardized(section: Document | None) -> StandardizedStatistics | None:
    if section is None:
        return None
    return StandardizedStatistics(section["counts"], section["means"], section["scatter"], section["feature_means"])


def _write_outlier_replacement(replacement: OutlierReplacement) -> Document:
    return {"columns": replacement.columns, "medians": replacement.median, "limits": replacement.limit}


def _read_outlier_replacement(section: Document | None) -> OutlierReplacement | None:
    return None if section is None else OutlierReplacement(section["columns"], section["medians"], section["limits"])


def _write_replicates(replicates: Replicates) -> Document:
    return {
        "correlation": replicates.correlation,
        "class_rows": replicates.class_row_counts,
        "n_groups": replicates.n_groups,
    }


def _read_replicates(section: Document | None) -> Replicates | None:
    return None if section is None else Replicates(section["correlation"], section["class_rows"], section["n_groups"])


def _write_weight_sums(weight_sums: WeightSums, labels: Array) -> Document:
    by_class = [list(weight_sums.by_label.get(label, ())) for label in labels]
    return {"by_class": by_class, "is_relative": weight_sums.is_relative}


def _read_weight_sums(section: Document | None, labels: Array) -> WeightSums | None:
    if section is None:
        return None
    by_label = {label: ClassWeight(*sums) for label, sums in zip(labels, section["by_class"], strict=True) if sums}
    return WeightSums(by_label, section["is_relative"])


def _write_assessment(assessment: Assessment, labels: Array) -> Document:
    violations = assessment.violations
    return {
        "tallies": [list(violations.replication_sums.get(label, ())) for label in labels],
        "clumped": violations.has_near_duplicates,
        "discrete": list(violations.discrete),
        "skewed": list(violations.skewed),
        "heavy_tailed": list(violations.heavy_tailed),
        "overconfident": assessment.is_overconfident,
        "typicality": None if assessment.typicality is None else _write_typicality(assessment.typicality),
    }


def _read_assessment(section: Document, labels: Array) -> Assessment:
    replication_sums = {
        label: ReplicationSums(*sums) for label, sums in zip(labels, section["tallies"], strict=False) if sums
    }
    columns = (tuple(section[kind]) for kind in ("discrete", "skewed", "heavy_tailed"))
    return Assessment(
        violations=AssumptionViolations(replication_sums, section["clumped"], *columns),
        is_overconfident=section["overconfident"],
        typicality=None if section["typicality"] is None else _read_typicality(section["typicality"]),
    )


def _write_typicality(typicality: HeldOutTypicality) -> Document:
    return {
        "law": write_normal_inverse_wishart(typicality.distribution),
        "offsets": typicality.offsets,
        "knots": typicality.knots,
        "shares": typicality.tail_fractions,
        "tail_rows": typicality.tail_rows,
        "tail_excess": typicality.tail_excess,
    }


def _read_typicality(section: Document) -> HeldOutTypicality:
    return HeldOutTypicality(
        distribution=read_normal_inverse_wishart(section["law"]),
        offsets=section["offsets"],
        knots=section["knots"],
        tail_fractions=section["shares"],
        tail_rows=section["tail_rows"],
        tail_excess=section["tail_excess"],
    )


def _write_proportions(proportions: ClassProportions) -> Document:
    match proportions:
        case DirichletProportions(concentration=concentration, counts=counts, draws=draws):
            return {"kind": "dirichlet", "concentration": concentration, "counts": counts, "draws": draws}
        case FixedProportions(pi=pi):
            return {"kind": "fixed", "probabilities": pi}
        case SampledProportions(draws=draws):
            return {"kind": "draws", "draws": draws}
    raise TypeError(f"The saved format does not support {type(proportions).__name__}.")


def _read_proportions(section: Document) -> ClassProportions:
    match section["kind"]:
        case "dirichlet":
            return DirichletProportions(section["concentration"], section["counts"], section["draws"])
        case "fixed":
            return FixedProportions(section["probabilities"])
        case "draws":
            return SampledProportions(section["draws"])
    raise KeyError(section["kind"])

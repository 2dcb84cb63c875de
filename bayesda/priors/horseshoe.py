"""The default prior on the class means, which shrinks small differences and preserves large ones.

In standardized units,

    mu_k ~ Normal(center + sum_j shift_kj b_j, Sigma_k / strength)
    shift_kj ~ Normal(0, shift_scale_j^2 shift_variance_kj)

    center ~ Normal(0, 10^2 I),   shift_variance_kj ~ InverseGamma(1, 1)
    shift_scale_j ~ HalfCauchy(global_scale) for a feature, and HalfCauchy(1) for a principal axis
    global_scale ~ HalfCauchy(n^(-1/2)),   strength^(-1/2) ~ HalfCauchy(1),   where n is the classes' harmonic mean size

The normal term models dense differences between the means, and the shifts model sparse ones. The b_j are the features,
then the leading principal axes of the pooled correlations, each of length one sd. A half-Cauchy scale for each gives a
horseshoe prior (Carvalho, Polson and Scott, 2010), so a direction is shrunk either strongly or hardly at all. The
variances make the shifts Student t across the classes, so that one class can differ from all the rest. The axes are
outside the global scale, or many irrelevant features would shrink a difference in overall size.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import stats

from bayesda.distributions.conditional_means import ConditionalMeans
from bayesda.distributions.gaussian import GaussianDraws, draw_means
from bayesda.empirical_bayes.principal_axes import find_leading_axes
from bayesda.priors.base import CollapsedStatistics, Units, VariableNames, validate_positive
from bayesda.priors.means import LabeledDraws, MeansPrior
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.utils.arrays import Array
from bayesda.utils.constants import POSITIVE_FLOOR

if TYPE_CHECKING:
    from bayesda.kernels import horseshoe as kernel
    from bayesda.kernels.gibbs import Trace

# Degrees of freedom of the shifts. A class mean z standard errors from the others is shrunk by (SHIFT_DF + 1) / z.
SHIFT_DF = 2.0
# In units of the within-class sd, so the prior on the center is effectively flat.
CENTER_SD = 10.0


@dataclass(frozen=True)
class Horseshoe:
    """A horseshoe prior on the differences between the class means, for the `mean_prior` argument.

    It shrinks the differences that noise could explain toward zero, and leaves large ones almost unchanged. Each class
    mean is the sum of a common center, a normal deviation and heavy-tailed shifts. The shifts allow a large difference
    in a single feature, in a single class, or along a leading principal component such as overall size. This prior
    needs sampling, and is the default with `LKJ`.

    Parameters
    ----------
    scale : float, optional
        The typical size of a shift, in within-class standard deviations. A smaller value shrinks the shifts more. By
        default, the scale for the features is estimated with the other parameters, as `global_scale` in `idata_`, and
        the scale for the principal components is 1.
    strength : float, optional
        The weight of the prior on the normal deviations, expressed as a number of rows, as in `NormalMeans`. By
        default, it is estimated with the other parameters.

    Attributes
    ----------
    scale, strength
        The values that were passed to the constructor.

    References
    ----------
    Carvalho, Polson and Scott (2010). The horseshoe estimator for sparse signals. Biometrika 97, 465-480.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, Horseshoe
    >>> model = BayesianLDA(mean_prior=Horseshoe(scale=0.05), random_state=0).fit(*load_iris(return_X_y=True))
    >>> model.idata_.posterior["shift_scale"]["direction"].values.tolist()
    ['x0', 'x1', 'x2', 'x3', 'principal axis 1']
    """

    scale: float | None = None
    strength: float | None = None

    def __post_init__(self) -> None:
        validate_positive(self, "scale", optional=True)
        validate_positive(self, "strength", optional=True)


@dataclass(frozen=True, kw_only=True)
class HorseshoePrior(MeansPrior):
    """The resolved horseshoe prior of the module docstring.

    Attributes
    ----------
    directions
        (J, p). The first p are the identity.
    scale, is_scale_sampled
        The half-Cauchy scale of `global_scale` if that is sampled, and otherwise of every `shift_scale`.
    kappa_0
        The strength, or None if it is sampled.
    """

    is_estimated = True

    directions: Array
    scale: float
    is_scale_sampled: bool
    kappa_0: float | None
    tail_df: float
    center_sd: float

    @classmethod
    def resolve(cls, user_prior: Horseshoe, standardized: StandardizedStatistics) -> Self:
        """Find the leading principal axes, and the standard error that scales the prior on `global_scale`."""
        variances, axes = find_leading_axes(standardized)
        mean_count = stats.hmean(standardized.counts[standardized.counts > 0].clip(1))
        return cls(
            directions=np.vstack([np.eye(standardized.n_features), np.sqrt(variances)[:, None] * axes]),
            scale=float(user_prior.scale or mean_count**-0.5),
            is_scale_sampled=user_prior.scale is None,
            kappa_0=user_prior.strength,
            tail_df=SHIFT_DF,
            center_sd=CENTER_SD,
        )

    @property
    def _axis_scale(self) -> float:
        return 1.0 if self.is_scale_sampled else float(self.scale)

    def collapse(self, standardized: StandardizedStatistics, *, shared: bool) -> CollapsedStatistics:
        """Return the within-class statistics only. The sampler adds the scatter of the means in each sweep."""
        return CollapsedStatistics(
            location=standardized.means,
            kappa=standardized.counts,
            scatter=standardized.get_group_scatter(shared),
            n_obs=standardized.get_group_counts(shared),
            n_features=standardized.n_features,
        )

    def build_sampler_model(self, standardized: StandardizedStatistics) -> kernel.Model:
        """Return the prior in the form that the default sampler takes."""
        from bayesda.kernels import horseshoe as kernel

        return kernel.Model(
            sample_means=standardized.means,
            error_variances=1 / np.maximum(standardized.counts, POSITIVE_FLOOR),
            directions=np.ascontiguousarray(self.directions),
            prior_scales=np.array([self.scale, (self.kappa_0 or 1.0) ** -0.5]),
            is_sampled=np.array([self.is_scale_sampled, self.kappa_0 is None]),
            axis_scale=self._axis_scale,
            tail_df=float(self.tail_df),
            center_sd=float(self.center_sd),
        )

    @property
    def _sampled_global_names(self) -> list[str]:
        return ["global_scale"] * self.is_scale_sampled + ["strength"] * (self.kappa_0 is None)

    def read_sampler_trace(
        self, trace: Trace, standardized: StandardizedStatistics
    ) -> tuple[dict[str, Array], ConditionalMeans]:
        """Return the hyperparameter draws in `trace`, and the distribution of the means given its shifts."""
        sparse_scale, dense_scale = trace.global_scales.T
        global_draws = {"global_scale": sparse_scale.copy(), "strength": dense_scale**-2}
        hyperparameters = {name: global_draws[name] for name in self._sampled_global_names}
        hyperparameters |= {"center": trace.center, "shift_scale": trace.scales, "shift_variance": trace.variances}
        return hyperparameters, ConditionalMeans.from_prior(
            standardized.counts, standardized.means, trace.class_centers, self._get_strength(hyperparameters)
        )

    def _get_strength(self, variables: Any) -> Any:
        """Return the strength (..., 1), from hyperparameter draws or a PyMC model."""
        return variables["strength"][..., None] if self.kappa_0 is None else np.full(1, self.kappa_0, float)

    def _compute_prior_scales(self, variables: Any) -> Any:
        """Return the half-Cauchy scale (..., J) of each `shift_scale`, from hyperparameter draws or a PyMC model."""
        is_feature = np.arange(len(self.directions)) < self.directions.shape[1]
        feature_scale = variables["global_scale"][..., None] if self.is_scale_sampled else self.scale
        return feature_scale * is_feature + self._axis_scale * ~is_feature

    def _compute_shift_covariance(self, variables: Any) -> Any:
        """Return the covariance (..., K, p, p) of sum_j shift_kj b_j, from hyperparameter draws or a PyMC model."""
        variances = variables["shift_scale"][..., None, :] ** 2 * variables["shift_variance"]
        return (self.directions.T * variances[..., None, :]) @ self.directions

    def _compute_mean_covariance(self, covariance: Any, variables: Any) -> Any:
        """Return the covariance (..., K, p, p) of mu about the center, given Sigma = `covariance` (..., G, p, p)."""
        return covariance / self._get_strength(variables)[..., None, None] + self._compute_shift_covariance(variables)

    def compute_log_density(self, draws: GaussianDraws, hyperparameters: dict[str, Array]) -> dict[str, Array]:
        """Return log prior densities (S,) by variable, with the shifts integrated out as in `to_pymc`."""
        factor = np.linalg.cholesky(self._compute_mean_covariance(draws.compute_covariance(), hyperparameters))
        marginal = GaussianDraws(draws.mean, factor)
        distances = marginal.compute_paired_distances(
            np.broadcast_to(hyperparameters["center"][:, None], draws.mean.shape)
        )
        log_densities = {
            name: self._build_hyperprior(name, hyperparameters).logpdf(values).reshape(len(draws), -1).sum(axis=1)
            for name, values in hyperparameters.items()
        }
        return {"mu": -(distances + marginal.log_det).sum(axis=0) / 2} | log_densities

    def _build_hyperprior(self, name: str, hyperparameters: dict[str, Array]) -> Any:
        """Return the SciPy distribution of the hyperparameter `name`, given the draws of those that precede it."""
        match name:
            case "global_scale":
                return stats.halfcauchy(scale=self.scale)
            case "strength":
                return stats.f(1, 1)  # the square of a half-Cauchy variable, and of its reciprocal
            case "center":
                return stats.norm(scale=self.center_sd)
            case "shift_scale":
                return stats.halfcauchy(scale=self._compute_prior_scales(hyperparameters))
        return stats.invgamma(self.tail_df / 2, scale=self.tail_df / 2)

    def _draw_class_centers(self, hyperparameters: dict[str, Array], rng: np.random.Generator) -> Array:
        """Draw center + sum_j shift_kj b_j from the prior, shaped (S, K, p)."""
        sd = hyperparameters["shift_scale"][:, None] * np.sqrt(hyperparameters["shift_variance"])
        return hyperparameters["center"][:, None] + rng.normal(scale=sd) @ self.directions

    def draw(self, factor: Array, n_classes: int, rng: np.random.Generator) -> GaussianDraws:
        n_directions, p = self.directions.shape
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(self._sampled_global_names, ())
        shapes |= {"center": (p,), "shift_scale": (n_directions,), "shift_variance": (n_classes, n_directions)}
        hyperparameters: dict[str, Array] = {}
        for name, shape in shapes.items():
            hyperparameters[name] = self._build_hyperprior(name, hyperparameters).rvs((len(factor), *shape), rng)
        centers = self._draw_class_centers(hyperparameters, rng)
        return GaussianDraws(draw_means(centers, self._get_strength(hyperparameters), factor, rng), factor)

    def compute_conditional_means(
        self,
        draws: GaussianDraws,
        hyperparameters: dict[str, Array],
        standardized: StandardizedStatistics,
        rng: np.random.Generator,
    ) -> ConditionalMeans:
        """Return the distribution of the means given shifts drawn conditionally on mu.

        Each shift is a prior draw plus its regression on the residual of mu from the matching prior draw of mu.
        """
        strength, centers = self._get_strength(hyperparameters), self._draw_class_centers(hyperparameters, rng)
        residual = draws.mean - draw_means(centers, strength, draws.factor, rng)
        total_covariance = self._compute_mean_covariance(draws.compute_covariance(), hyperparameters)
        whitened_residual = np.linalg.solve(total_covariance, residual[..., None])
        centers += (self._compute_shift_covariance(hyperparameters) @ whitened_residual)[..., 0]
        return ConditionalMeans.from_prior(standardized.counts, standardized.means, centers, strength)

    def to_pymc(
        self, chol: Any, mode: Array, standardized: StandardizedStatistics, units: Units, names: VariableNames
    ) -> Any:
        """Add `mu` to the current model. The shifts are integrated out, since NUTS would diverge in their funnels."""
        import pymc as pm

        from bayesda.distributions.whitening import ConditionallyWhitened, Whitened

        origin, feature_scale = units.space.center, units.space.scale
        model = pm.modelcontext(None)
        model.add_coord("direction", self._get_direction_names(units))
        if self.is_scale_sampled:
            pm.HalfCauchy("global_scale", self.scale)
        if self.kappa_0 is None:
            pm.CustomDist(
                "strength",
                dist=lambda size: pm.HalfCauchy.dist(1, size=size) ** 2,
                logp=lambda strength: -pm.math.log(np.pi * strength**0.5 * (1 + strength)),
                support_point=lambda rv, size: pm.math.ones_like(rv),
                default_transform=pm.distributions.transforms.log,
            )
        mean_covariance = (mode @ mode.mT).mean(axis=0) / standardized.counts.mean() + np.cov(
            standardized.means.T, bias=True
        )
        center = pm.Normal(
            "center",
            origin,
            self.center_sd * feature_scale,
            default_transform=Whitened(origin, feature_scale[:, None] * np.linalg.cholesky(mean_covariance)),
            dims=names.feature,
        )
        pm.HalfCauchy("shift_scale", self._compute_prior_scales(model), dims="direction")
        pm.InverseGamma("shift_variance", self.tail_df / 2, self.tail_df / 2, dims=("class", "direction"))
        whitener = np.sqrt(standardized.counts)[:, None, None] * np.linalg.inv(mode) / feature_scale
        return pm.MvNormal(
            names.mu,
            center,
            self._compute_mean_covariance(chol @ chol.mT, model) * np.outer(feature_scale, feature_scale),
            default_transform=ConditionallyWhitened(origin + feature_scale * standardized.means, whitener),
            dims=("class", names.feature),
        )

    def _get_direction_names(self, units: Units) -> Array:
        n_axes = len(self.directions) - len(units.features)
        return np.array([*units.features, *(f"principal axis {i + 1}" for i in range(n_axes))], object)

    def label_hyperparameters(self, hyperparameters: dict[str, Array], units: Units) -> dict[str, LabeledDraws]:
        direction_coords = {"direction": self._get_direction_names(units)}
        center = units.space.center + units.space.scale * hyperparameters["center"]
        return {name: LabeledDraws(hyperparameters[name], {}) for name in self._sampled_global_names} | {
            "center": LabeledDraws(center, {"feature": units.features}),
            "shift_scale": LabeledDraws(hyperparameters["shift_scale"], direction_coords),
            "shift_variance": LabeledDraws(
                hyperparameters["shift_variance"], {"class": units.labels} | direction_coords
            ),
        }

    def read_trace(self, trace: dict[str, Array], units: Units) -> dict[str, Array]:
        hyperparameters = {name: trace[name] for name in (*self._sampled_global_names, "shift_scale", "shift_variance")}
        return hyperparameters | {"center": (trace["center"] - units.space.center) / units.space.scale}

    def to_user_units(self, units: Units) -> Horseshoe:
        return Horseshoe(None if self.is_scale_sampled else self.scale, self.kappa_0)

    def describe(self) -> str:
        settings = {"scale": None if self.is_scale_sampled else self.scale, "strength": self.kappa_0}
        arguments = ", ".join(f"{name}={value:.3g}" for name, value in settings.items() if value is not None)
        return (
            f"class means: Horseshoe({arguments}), a prior that shrinks small differences between the means toward 0 "
            "and leaves large ones almost unchanged"
        )

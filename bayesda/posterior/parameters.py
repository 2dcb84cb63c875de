"""The posterior of the parameters of all features: a base posterior, a categorical regression and corrections."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bayesda.distributions.categorical_regression import CategoricalRegression
from bayesda.distributions.gaussian import GaussianDraws
from bayesda.distributions.normal_inverse_wishart import NormalInverseWishart
from bayesda.posterior.base import BasePosterior, CacheFreePickling, validate_draw_memory
from bayesda.posterior.monte_carlo import MonteCarlo
from bayesda.priors.base import NUMERIC_VARIABLE_NAMES, Units
from bayesda.priors.means import LabeledDraws
from bayesda.statistics.feature_space import FeatureSpace
from bayesda.utils.arrays import Array


@dataclass(frozen=True, eq=False)
class StudentTCorrection:
    """The correction of a Gaussian posterior for Student-t classes whose row weights were estimated by EM.

    `distribution` has the Gaussian predictive. `nu_draws` is (S, 1), and `covariance_multipliers` (S, G) has mean 1.
    """

    distribution: NormalInverseWishart
    nu_estimate: float
    nu_draws: Array
    covariance_multipliers: Array


@dataclass(frozen=True, eq=False)
class MissingValueCorrection:
    """The variance that missing training values add to the draws. It changes neither moments nor predictions.

    `mean_factor` (K, q, q) is a factor of the covariance added to the means; for wide data it is the added sd (K, p).
    `log_variance_correction` (G, q) is added to the variance of each log variance.
    """

    mean_factor: Array
    log_variance_correction: Array

    def draw_mean_shifts(self, draw_count: int, monte_carlo: MonteCarlo) -> Array:
        """Draw the shifts (S, K, q) of the means, or (S, K, p) for wide data."""
        factor = self.mean_factor
        noise = monte_carlo.make_rng("gaps").standard_normal((len(factor), draw_count, factor.shape[1]))
        return (noise * factor[:, None] if factor.ndim == 2 else noise @ factor.mT).swapaxes(0, 1)


@dataclass(frozen=True, eq=False)
class ParameterPosterior(CacheFreePickling):
    """The posterior that reports describe. Each optional field transforms `base`, in the order of the fields.

    `categorical_regression` regresses the indicator columns of categorical features on the numeric features.
    """

    base: BasePosterior
    student_t_correction: StudentTCorrection | None = None
    categorical_regression: CategoricalRegression | None = None
    missing_value_correction: MissingValueCorrection | None = None

    @property
    def monte_carlo(self) -> MonteCarlo:
        """The number of draws, their seed, and the tolerances of averages."""
        return self.base.monte_carlo

    @property
    def shared(self) -> bool:
        """Whether the classes share one covariance, so that G is 1."""
        return self.base.shared

    @property
    def nu(self) -> Array | None:
        """Draws (S, 1) or (S, K) of the degrees of freedom of Student-t classes. None for Gaussian classes."""
        return self.base.nu if self.student_t_correction is None else self.student_t_correction.nu_draws

    @cached_property
    def effect_draws(self) -> Array:
        """Draws (S, K, m) of `level_effect`, the parameters of `categorical_regression`."""
        assert self.categorical_regression is not None
        rng = self.monte_carlo.make_rng("effects")
        return self.categorical_regression.draw_parameters(self.monte_carlo.n_draws, rng)

    @cached_property
    def draws(self) -> GaussianDraws:
        """`monte_carlo.n_draws` draws of mu and Sigma, ordered by chain."""
        draws = self.base.draws
        if (student_t := self.student_t_correction) is not None:
            draws = replace(draws, factor=draws.factor * np.sqrt(student_t.covariance_multipliers)[..., None, None])
        if (regression := self.categorical_regression) is not None:
            validate_draw_memory(len(draws), draws.n_groups, len(regression.layout.category_indices))
            draws = regression.join_draws(draws, regression.convert_to_effects(self.effect_draws))
        correction = self.missing_value_correction
        if correction is None or self.base.n_null_dims:  # the correction is per feature, and wide draws are per axis
            return draws
        rng = self.monte_carlo.make_rng("gap scales")
        rescaled = draws.perturb_variances(self.mean_location(), correction.log_variance_correction, rng)
        return replace(rescaled, mean=draws.mean + correction.draw_mean_shifts(len(draws), self.monte_carlo))

    def draw_feature_means(self, space: FeatureSpace, chain_length: int) -> Array:
        """Draw `chain_length` standardized means per chain, (S, K, p), without drawing Sigma."""
        if (regression := self.categorical_regression) is None:
            means = self.base.draw_feature_means(space, chain_length)
        else:
            layout, numeric_space = regression.layout, regression.layout.select_numeric_space(space)
            numeric_means = self.base.draw_feature_means(numeric_space, chain_length)[
                ..., : len(layout.numeric_features)
            ]
            slopes = numeric_space.to_features(regression.slopes)
            effects = regression.convert_to_effects(
                self.effect_draws[self.monte_carlo.get_thinned_indices(chain_length)]
            )
            means = np.empty((*effects.shape[:2], space.n_features))
            means[..., layout.numeric_features] = numeric_means
            means[..., layout.indicator_features] = effects + numeric_means @ slopes.T
        correction = self.missing_value_correction
        return means if correction is None else means + correction.draw_mean_shifts(len(means), self.monte_carlo)

    def select_numeric(self) -> ParameterPosterior:
        """Return the posterior of the numeric features, without any `missing_value_correction`."""
        return ParameterPosterior(self.base, self.student_t_correction)

    def mean_location(self) -> Array:
        """Return E[mu], (K, q)."""
        location = self.base.mean_location()
        return (
            location
            if self.categorical_regression is None
            else self.categorical_regression.join_means(location, self.categorical_regression.effects)
        )

    def _join_categorical_features(self, regression: CategoricalRegression, numeric_covariance: Array) -> GaussianDraws:
        """Return one Gaussian per class over all features, given `numeric_covariance` (G, p, p)."""
        return regression.join_draws(
            GaussianDraws.from_single_draw(self.base.mean_location(), numeric_covariance), regression.effects
        )

    def mean_covariance(self) -> Array:
        """Return E[Sigma], (G, q, q)."""
        covariance = self.base.mean_covariance()
        return (
            covariance
            if self.categorical_regression is None
            else self._join_categorical_features(self.categorical_regression, covariance).mean_covariance()
        )

    def mean_precision(self) -> Array:
        """Return E[Sigma^-1], (G, q, q)."""
        precision = self.base.mean_precision()
        if (student_t := self.student_t_correction) is not None:
            precision = precision * (1 / student_t.covariance_multipliers).mean(axis=0)[:, None, None]
        if self.categorical_regression is None:
            return precision
        return self._join_categorical_features(self.categorical_regression, np.linalg.inv(precision)).mean_precision()

    def mean_log_det(self) -> Array:
        """Return E[log|Sigma|], (G,)."""
        log_det = self.base.mean_log_det()
        if (student_t := self.student_t_correction) is not None:
            log_det = log_det + student_t.distribution.n_features * np.log(student_t.covariance_multipliers).mean(
                axis=0
            )
        if self.categorical_regression is None:
            return log_det
        return (
            log_det * bool(len(self.categorical_regression.layout.numeric_indices))
            + np.linalg.slogdet(self.categorical_regression.residual).logabsdet
        )

    def typical_covariance(self) -> Array:
        """Return a covariance (G, q, q) at the center of `draws`.

        For wide data the draws are of a block of Sigma^-1, whose inverse is far smaller than that block of Sigma.
        """
        return np.linalg.inv(self.mean_precision()) if self.base.n_null_dims else self.mean_covariance()

    def label_hyperparameters(self, draw_indices: Array | slice, units: Units) -> dict[str, LabeledDraws]:
        """Return the selected draws of the other free variables of the PyMC model, by name."""
        if self.categorical_regression is None:
            return self.base.label_hyperparameters(draw_indices, units)
        layout = self.categorical_regression.layout
        effect_coords = {"class": units.labels, "level": units.features[layout.indicator_features]}
        variables = {"level_effect": LabeledDraws(self.effect_draws[draw_indices], effect_coords)}
        renamed_dims = {"feature": NUMERIC_VARIABLE_NAMES.feature}  # "feature" includes the indicator columns
        for name, (values, coords) in self.base.label_hyperparameters(
            draw_indices, units.select_numeric(layout)
        ).items():
            variables[name] = LabeledDraws(
                values, {renamed_dims.get(dim, dim): labels for dim, labels in coords.items()}
            )
        return variables

    def draw_prior(self, draw_indices: Array, rng: np.random.Generator) -> GaussianDraws | None:
        """Draw from the prior once per index. Return None if the prior is improper or unknown."""
        draws = self.base.draw_prior(draw_indices, rng)
        if draws is None or (regression := self.categorical_regression) is None:
            return draws
        parameters = regression.draw_parameters(len(draws), rng, prior=True)
        return regression.join_draws(draws, regression.convert_to_effects(parameters))

    def get_prior_arguments(self, units: Units) -> dict[str, Any]:
        """Return the estimator arguments, in the user's `units`, that specify the prior of the numeric features."""
        if self.base.prior is None or (
            self.categorical_regression is not None and not len(self.categorical_regression.layout.numeric_indices)
        ):
            return {}
        return self.base.prior.to_user_units(
            units if self.categorical_regression is None else units.select_numeric(self.categorical_regression.layout)
        )

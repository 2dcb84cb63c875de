"""The predictive under a sampled covariance, by importance sampling with an affine map of the draws for each row.

The method is original to bayesda. Given Sigma, a new row z is Normal(location, c Sigma). Write
d = (z - location) / sqrt(c). A simple average of that density is dominated by the few draws with a large variance along
d.

Let U be the `CovariancePotential`, with scatter W, and U_z = U + log|Sigma| / 2 + d' Sigma^-1 d / 2 the potential with
z added to the data. Under the invariant measure, p(z) is (2 pi c)^(-p/2) times the ratio of the integrals of exp(-U_z)
and exp(-U). Any map Sigma -> T Sigma T' preserves that measure, so for every T

    p(z) = (2 pi c)^(-p/2) E[exp(U(Sigma) - U_z(T Sigma T'))]

Take T = D R. R = I + (g - 1) d u', with u'd = 1, scales by g along d, which is sufficient for an inverse Wishart. The
diagonal D scales single features, which suits a prior that penalizes correlation. Then

    U(Sigma) - U_z(T Sigma T') = -log|Sigma| / 2 + sum_j h_j(Sigma_jj) + E

with E as in `kernels/importance_sampling.py`. With u along E[Sigma^-1] d, and the g and D that maximize E at the
posterior means, the transformed draws approximate the posterior given z, so the estimate has a low variance.

Under a horseshoe prior, the location and W vary by draw. The identity holds conditionally on them, so one T applies to
all draws. The maps and every matrix are in the `basis` of the potential.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from bayesda.distributions.conditional_means import ConditionalMeans
from bayesda.distributions.covariance_potential import CovariancePotential
from bayesda.distributions.gaussian import (
    GaussianDraws,
    compute_gaussian_log_density,
    compute_predictive_inflation,
    get_covariance_index,
)
from bayesda.posterior.monte_carlo import MonteCarlo
from bayesda.posterior.stein_matching import match_potential
from bayesda.predictive.averaging import Estimate, average_in_stages, compute_log_sum_and_ratios
from bayesda.predictive.conditioned_draws import AffineMaps
from bayesda.utils.arrays import Array
from bayesda.utils.constants import CACHE_BLOCK_SIZE

if TYPE_CHECKING:
    from bayesda.kernels.importance_sampling import PosteriorMoments


@dataclass(frozen=True)
class _Stage:
    """The draws of one stage, indexed by the last axis.

    Attributes
    ----------
    precision, covariance, scatter
        (G, p, p, S): Sigma^-1, Sigma and W.
    variances
        (G, p, S): the diagonal of Sigma.
    location_offset
        (K, p, S): the location of each draw minus the mean location, divided by sqrt(c).
    inflation_ratio
        (K, S): the mean of c divided by the c of each draw.
    constant
        (K, S): the terms of the exponent that do not depend on the row.
    """

    precision: Array
    covariance: Array
    scatter: Array
    variances: Array
    location_offset: Array
    inflation_ratio: Array
    constant: Array

    def compute_scaling_coefficients(self, k: int) -> Array:
        """Return H (p^2, S). Scaling by D adds (shrink_i shrink_j - 1) H_ij to the training and new row distances."""
        group = get_covariance_index(k, len(self.precision))
        products = self.location_offset[k][:, None] * (self.location_offset[k] * self.inflation_ratio[k])
        products += self.scatter[group]
        products *= self.precision[group]
        return products.reshape(-1, products.shape[-1])


def _build_moments(
    potential: CovariancePotential, precision: Array, covariance: Array, scatter: Array
) -> list[PosteriorMoments]:
    """Combine the posterior means (G, p, p) with the constants of `potential`, for each covariance."""
    from bayesda.kernels.importance_sampling import PosteriorMoments

    constants = (potential.get_variance_coefficients(), potential.det_power + 1.0, np.maximum(potential.n_obs, 1.0))
    return [PosteriorMoments(*group) for group in zip(precision, covariance, scatter, *constants, strict=True)]


@dataclass(frozen=True)
class ImportanceSampler:
    """The importance-sampling predictive of K classes. `potential` excludes the scatter that `means` adds."""

    potential: CovariancePotential
    draws: GaussianDraws
    means: ConditionalMeans
    monte_carlo: MonteCarlo

    @cached_property
    def _location(self) -> Array:
        return self.means.location.mean(axis=0)

    @cached_property
    def _inflation(self) -> Array:
        return compute_predictive_inflation(self.means.kappa).mean(axis=0)

    def _build_stage(self, draw_indices: Array) -> _Stage:
        draws, means = self.draws.take(draw_indices), self.means.take(draw_indices)
        basis = self.potential.get_basis()
        covariance = basis.inverse.transform_matrices(draws.compute_covariance()).transpose(1, 2, 3, 0).copy()
        variances = np.einsum("gjjs->gjs", covariance).copy()
        scatter = self.potential.scatter + means.compute_scatter(shared=draws.n_groups == 1)
        location_offset = (means.location - self._location) / np.sqrt(self._inflation)[:, None]
        inflation_ratio = (self._inflation / compute_predictive_inflation(means.kappa)).T
        offset_distances = draws.replace_means(np.zeros(1)).compute_paired_distances(location_offset)
        p = self.potential.n_features
        return _Stage(
            precision=basis.inverse.transform_matrices(draws.precision).transpose(0, 2, 3, 1).copy(),
            covariance=covariance,
            scatter=basis.inverse.transform_matrices(scatter).transpose(1, 2, 3, 0).copy(),
            variances=variances,
            location_offset=basis.inverse.transform_vectors(location_offset).transpose(1, 2, 0).copy(),
            inflation_ratio=inflation_ratio.copy(),
            constant=self.potential.compute_variance_term(variances.mT)
            + (p * np.log(inflation_ratio) - inflation_ratio * offset_distances) / 2,
        )

    @cached_property
    def _stages(self) -> list[_Stage]:
        return [self._build_stage(self.monte_carlo.order[span]) for span in self.monte_carlo.stages]

    @cached_property
    def _coefficients(self) -> Array:
        return self.potential.get_variance_coefficients()

    @cached_property
    def _moments(self) -> list[PosteriorMoments]:
        precision, covariance, scatter = (
            np.sum([getattr(stage, name).sum(axis=-1) for stage in self._stages], axis=0) / len(self.draws)
            for name in ("precision", "covariance", "scatter")
        )
        return _build_moments(self.potential, precision, covariance, scatter)

    @cached_property
    def _batch_moments(self) -> list[list[PosteriorMoments]]:
        """The moments of each of S^(1/3) batches of consecutive draws, with the potential fitted to that batch."""
        # `match_potential` only removes rows, so it starts with more rows than any batch needs.
        n_obs, to_basis = self.potential.n_obs, self.potential.get_basis().inverse.transform_matrices
        initial = replace(self.potential, det_power=self.potential.det_power + n_obs, n_obs=2 * n_obs)
        batch_moments = []
        for draw_indices in np.array_split(np.arange(len(self.draws)), round(len(self.draws) ** (1 / 3))):
            potential = match_potential(initial, draws := self.draws.take(draw_indices))
            matrices = (draws.mean_precision(), draws.mean_covariance(), potential.scatter)
            batch_moments.append(_build_moments(potential, *map(np.ascontiguousarray, map(to_basis, matrices))))
        return batch_moments

    @cached_property
    def _variance_term_at_mean(self) -> Array:
        return self.potential.compute_variance_term(
            np.array([moments.covariance.diagonal() for moments in self._moments])
        )

    @cached_property
    def _log_weights(self) -> Array:
        """The log weight (K, S) of each draw, which is the log of the factor |Sigma|^(-1/2)."""
        log_weights = -self.draws.log_det[:, self.monte_carlo.order] / 2
        return np.broadcast_to(log_weights, (len(self._location), len(self.draws)))

    @cached_property
    def _log_constant(self) -> Array:
        """The log (K,) of (2 pi c)^(-p/2) E[|Sigma|^(-1/2)]. It does not depend on the row, so it uses all draws."""
        log_mean_weight = compute_log_sum_and_ratios(self._log_weights)[0] - np.log(len(self.draws))
        return compute_gaussian_log_density(np.zeros(1), -2 * log_mean_weight, self._location.shape[1], self._inflation)

    @cached_property
    def _constant_error(self) -> Array:
        """The standard error (K,) of `_log_constant`. With one covariance it is common to the classes, and cancels."""
        ratios = compute_log_sum_and_ratios(-self.draws.log_det / 2)[1]
        return self.monte_carlo.compute_standard_error(ratios) * np.full(len(self._location), self.draws.n_groups > 1)

    def _compute_deviations(self, z: Array, k: int) -> Array:
        deviations = (z - self._location[k]) / np.sqrt(self._inflation[k])
        return np.ascontiguousarray(self.potential.get_basis().inverse.transform_vectors(deviations))

    def _search_maps(
        self, z: Array, k: int, moments: list[PosteriorMoments], scale_features: bool
    ) -> tuple[AffineMaps, Array]:
        """Return the map T of each row that maximizes E at the `moments` of class `k`, and that maximum (n,)."""
        from bayesda.kernels.importance_sampling import SearchSettings, optimize_affine_maps

        settings = self.monte_carlo
        steps = settings.scale_search_steps if scale_features else 0
        search = SearchSettings(settings.search_width, settings.search_max_widths, settings.search_tolerance, steps)
        deviations, group = self._compute_deviations(z, k), get_covariance_index(k, len(moments))
        shrink, u, stretch, exponent = optimize_affine_maps(deviations, moments[group], search)
        return AffineMaps(deviations * shrink, u, stretch, shrink), exponent

    def optimize_maps(self, z: Array, k: int, scale_features: bool = True) -> tuple[AffineMaps, Array]:
        """Return the map T of each row for class `k`, and the approximate log density (n,) at the posterior means."""
        maps, exponent = self._search_maps(z, k, self._moments, scale_features)
        group = get_covariance_index(k, self.potential.n_groups)
        return maps, exponent + self._variance_term_at_mean[group] + self._log_constant[k]

    def compute_batch_exponents(self, z: Array) -> Array:
        """Return the approximate log densities (B, K, n), less their constants, under the potential of each batch.

        If `potential` was fitted to the draws, their spread gives the error that this causes.
        """
        exponents = []
        for moments in self._batch_moments:
            variance_term = self.potential.compute_variance_term(np.array([m.covariance.diagonal() for m in moments]))
            class_exponents = [self._search_maps(z, k, moments, False)[1] for k in range(len(self._location))]
            exponents.append(class_exponents + variance_term[:, None])
        return np.array(exponents)

    def _compute_exponents(self, maps: AffineMaps, stage: _Stage, k: int) -> Array:
        """Return sum_j h_j(Sigma_jj) + E, (rows, draws of `stage`)."""
        from bayesda.kernels.importance_sampling import compute_importance_exponents

        group = get_covariance_index(k, self.potential.n_groups)
        p, n_draws = stage.variances.shape[1:]
        block_size = max(32, CACHE_BLOCK_SIZE // (p * n_draws))
        exponents = np.empty((len(maps.d), n_draws))
        scaling_coefficients = stage.compute_scaling_coefficients(k) if (maps.shrink != 1).any() else None
        for start in range(0, len(exponents), block_size):  # gen_batches would add 10% to the time for one row
            rows = slice(start, start + block_size)
            d, u, stretch, shrink = maps.take(rows)
            products = (
                (vectors @ matrices[group].reshape(p, -1)).reshape(-1, p, n_draws)
                for vectors, matrices in ((d, stage.precision), (u, stage.covariance), (shrink * u, stage.scatter))
            )
            per_draw = (stage.variances[group], stage.location_offset[k], stage.inflation_ratio[k])
            power = self.potential.det_power[group] + 1
            exponents[rows] = compute_importance_exponents(
                d, u, shrink, stretch, *products, *per_draw, self._coefficients[group], power
            )
            if scaling_coefficients is not None:
                exponents[rows] -= (
                    (shrink[:, :, None] * shrink[:, None] - 1).reshape(-1, p * p) @ scaling_coefficients / 2
                )
        exponents += stage.constant[k]
        return exponents

    def compute_log_weights(self, maps: AffineMaps, k: int, n_draws: int) -> Array:
        """Return the log importance weights (n, n_draws) under `maps`, up to a term per row.

        The draws are the first `n_draws` of `monte_carlo.order`.
        """
        spans = zip(self._stages, self.monte_carlo.stages, strict=True)
        exponents = np.hstack(
            [self._compute_exponents(maps, stage, k) for stage, span in spans if span.start < n_draws]
        )
        return exponents[:, :n_draws] + self._log_weights[k, :n_draws]

    def _compute_upper_bounds(self, z: Array) -> Array:
        """Return approximate upper bounds (K, n) on the log density over all D: a Student t that ignores the prior."""
        bounds = np.empty((len(self._location), len(z)))
        for k in range(len(bounds)):
            moments, deviations = (
                self._moments[get_covariance_index(k, self.potential.n_groups)],
                self._compute_deviations(z, k),
            )
            bounds[k] = (
                -(moments.n_obs + 1)
                / 2
                * np.log1p(np.vecdot(deviations @ moments.precision, deviations) / moments.n_obs)
            )
        return bounds + self._log_constant[:, None]

    def _screen_classes(self, approximation: Array, upper_bounds: Array, log_pi: Array) -> Array:
        """Return the mask (K, n) of the probable classes of each row that has more than one.

        The error of `approximation` is about half the variance of the exponent over the draws. That is of the order of
        p (p + e) / n_obs, where e is the decrease of the exponent of the row at its nearest class.
        """
        p = self._location.shape[1]
        exponent_decrease = (self._log_constant[:, None] - approximation).min(axis=0).clip(0)
        approximation_error = p * (p + exponent_decrease) / max(self.potential.n_obs.min(), 1)
        max_log_joint = (approximation + log_pi).max(axis=0)
        is_probable = (
            upper_bounds + log_pi > max_log_joint - self.monte_carlo.max_log_joint_deficit - approximation_error
        )
        return is_probable & (is_probable.sum(axis=0) > 1)

    def estimate(self, z: Array, log_pi: Array, precise: Array) -> Estimate:
        """Estimate the log densities of the rows `z` (n, p). An improbable class gets no draws unless `precise`.

        `log_pi` and the mask `precise` are (K, n).
        """
        maps, approximations = zip(
            *(self.optimize_maps(z, k, scale_features=False) for k in range(len(log_pi))), strict=True
        )
        approximation = np.stack(approximations)
        if self.monte_carlo.scale_search_steps:
            needs_scaling = precise | self._screen_classes(
                approximation, np.maximum(approximation, self._compute_upper_bounds(z)), log_pi
            )
            for k in np.flatnonzero(needs_scaling.any(axis=1)).tolist():
                scaled_maps, approximation[k, needs_scaling[k]] = self.optimize_maps(z[needs_scaling[k]], k)
                maps[k].set_rows(needs_scaling[k], scaled_maps)

        def compute_log_terms(stage: int, k: int, rows: Array) -> Array:
            return self._compute_exponents(maps[k].take(rows), self._stages[stage], k) + self._log_constant[k]

        return average_in_stages(
            compute_log_terms,
            self.monte_carlo,
            log_weights=self._log_weights,
            approximation=approximation,
            needs_draws=precise | self._screen_classes(approximation, approximation, log_pi),
            precise=precise,
            log_pi=log_pi,
        ).add_error(self._constant_error[:, None], log_pi)

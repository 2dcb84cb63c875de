"""Compute the posterior of LDA or QDA: in closed form, by HMC, by Gibbs sampling with data augmentation, or by NUTS."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesda.distributions.conditional_means import ConditionalMeans
from bayesda.distributions.gaussian import GaussianDraws, draw_means
from bayesda.inference.augmented_rows import AugmentedRows
from bayesda.inference.config import FitConfig
from bayesda.inference.generative_model import GenerativeModel
from bayesda.plan import InferencePlan
from bayesda.posterior.conjugate import ConjugatePosterior
from bayesda.posterior.corrections import compute_student_t_correction
from bayesda.posterior.monte_carlo import MonteCarlo
from bayesda.posterior.parameters import ParameterPosterior
from bayesda.posterior.sampled import SampledPosterior
from bayesda.posterior.stein_matching import match_conditional_means, match_potential
from bayesda.priors.base import CollapsedStatistics
from bayesda.priors.horseshoe import HorseshoePrior
from bayesda.priors.inverse_wishart import InverseWishart, compute_log_variance_correction
from bayesda.priors.joint import JointPrior
from bayesda.priors.means import NormalMeansPrior
from bayesda.priors.proportions import ClassProportions, DirichletProportions
from bayesda.samplers.diagnostics import SamplerRun, compute_diagnostics, extract_parameter_series
from bayesda.statistics.feature_space import StandardizedStatistics
from bayesda.statistics.rows import Rows
from bayesda.statistics.sufficient_statistics import StudentTStatistics
from bayesda.utils.arrays import Array

if TYPE_CHECKING:
    from bayesda.kernels.gibbs import Trace
    from bayesda.kernels.horseshoe import Model


@dataclass(frozen=True)
class InferenceProblem:
    """A generative model with resolved priors, and the inputs that its solvers need. `solve` runs the planned solver.

    Attributes
    ----------
    augmented_rows
        The rows whose missing values or Student-t weights are sampled, or None if the plan samples neither.
    rows
        If there are `augmented_rows`, all training rows that are not already summarized in earlier statistics.
    student_t
        The EM estimate of nu and its variance, or None for a Gaussian likelihood.
    verbose
        Whether to show the sampler's progress and warn if it does not converge.
    """

    config: FitConfig
    plan: InferencePlan
    model: GenerativeModel
    augmented_rows: AugmentedRows | None
    rows: Rows | None
    student_t: StudentTStatistics | None
    monte_carlo: MonteCarlo
    verbose: bool

    @property
    def prior(self) -> JointPrior:
        """Return the prior on the means and covariances of the numeric features."""
        return self.model.prior

    @property
    def numeric_statistics(self) -> StandardizedStatistics:
        """Return the standardized statistics of the numeric features."""
        return self.model.numeric_statistics

    def solve(self) -> tuple[ParameterPosterior, ClassProportions]:
        """Run the solver that `plan` selects. Return the posterior and the class proportions (sampled under NUTS)."""
        proportions = self.model.proportions
        posterior: ConjugatePosterior | SampledPosterior
        if self.plan.algorithm == "nuts":
            posterior, proportions = self._sample_by_nuts()
        elif self.plan.algorithm == "closed_form":
            posterior = self._solve_in_closed_form()
        elif self.augmented_rows is not None:  # the plan samples the latent variables
            posterior = self._sample_by_data_augmentation(self.augmented_rows)
        else:
            posterior = self._sample_from_statistics()
        student_t_correction = None
        if self.student_t is not None and self.augmented_rows is None:
            counts = self.model.full_statistics.get_group_counts(self.config.shared)
            student_t_correction = compute_student_t_correction(posterior, self.student_t, counts)
        return ParameterPosterior(posterior, student_t_correction, self.model.regression), proportions

    @cached_property
    def _collapsed_statistics(self) -> CollapsedStatistics:
        return self.prior.means.collapse(self.numeric_statistics, shared=self.config.shared)

    @cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng([self.monte_carlo.seed, 1])  # independent of the chains' random streams

    def _solve_in_closed_form(self) -> ConjugatePosterior:
        distribution = self.prior.covariance.compute_conjugate_posterior(self._collapsed_statistics)
        user_prior = self.config.covariance_prior
        is_sd_estimated = isinstance(user_prior, InverseWishart) and user_prior.sd is None
        log_variance_correction = (
            compute_log_variance_correction(distribution, self.numeric_statistics)
            if is_sd_estimated
            else np.zeros(distribution.n_groups)
        )
        return ConjugatePosterior(
            prior=self.prior,
            distribution=distribution,
            log_variance_correction=log_variance_correction,
            monte_carlo=self.monte_carlo,
        )

    def _run_chains(self, means_model: Model | None, **latent_states: Any) -> tuple[Trace, SamplerRun]:
        from bayesda.samplers.gibbs import sample_gibbs

        return sample_gibbs(
            self.prior.covariance.build_potential(self._collapsed_statistics),
            means_model,
            self.monte_carlo.n_chains,
            self.monte_carlo.chain_length,
            self.monte_carlo.seed,
            extend=self.config.draws is None,
            show_progress=self.verbose,
            **latent_states,
        )

    def _sample_from_statistics(self) -> SampledPosterior:
        """Sample the covariances and hyperparameters with the means integrated out, then the means given each draw."""
        horseshoe = self.prior.means if isinstance(self.prior.means, HorseshoePrior) else None
        trace, run = self._run_chains(
            None if horseshoe is None else horseshoe.build_sampler_model(self.numeric_statistics)
        )
        if horseshoe is None:
            hyperparameters: dict[str, Array] = {}
            conditional_means = ConditionalMeans.from_location(
                self._collapsed_statistics.location[None], self._collapsed_statistics.kappa[None]
            )
        else:
            hyperparameters, conditional_means = horseshoe.read_sampler_trace(trace, self.numeric_statistics)
        draws = GaussianDraws(
            draw_means(conditional_means.location, conditional_means.kappa, trace.factors, self._rng), trace.factors
        )
        return self._build_sampled_posterior(draws, hyperparameters, conditional_means, run)

    def _sample_by_data_augmentation(self, augmented_rows: AugmentedRows) -> SampledPosterior:
        """Sample the parameters jointly with the missing values or Student-t weights of `augmented_rows`.

        Only the parameter draws are stored, because the statistics of each draw would disclose the training rows.
        """
        from bayesda.samplers.gibbs import build_normal_means_model

        means_prior = self.prior.means
        assert isinstance(means_prior, HorseshoePrior | NormalMeansPrior)
        if isinstance(means_prior, HorseshoePrior):
            means_model = means_prior.build_sampler_model(self.numeric_statistics)
        else:
            centers = np.broadcast_to(means_prior.center, self.numeric_statistics.means.shape).copy()
            means_model = build_normal_means_model(centers, means_prior.kappa_0)
        # With no scatter from the data, the scatter of the potential is that of the prior alone.
        zero_scatter_statistics = replace(
            self._collapsed_statistics, scatter=np.zeros_like(self._collapsed_statistics.scatter)
        )
        prior_scatter = self.prior.covariance.build_potential(zero_scatter_statistics).scatter
        student_t_state = None
        if self.prior.degrees_of_freedom is not None and self.student_t is not None:
            student_t_state = augmented_rows.build_student_t_state(
                self.prior.degrees_of_freedom, self.student_t.nu, prior_scatter
            )
        row_states = augmented_rows.build_sampler_state(self.numeric_statistics, prior_scatter)
        trace, run = self._run_chains(means_model, augmented=row_states, student_t_state=student_t_state)
        hyperparameters = (
            means_prior.read_sampler_trace(trace, self.numeric_statistics)[0]
            if isinstance(means_prior, HorseshoePrior)
            else {}
        )
        correction = means_prior.draw_mean_correction(len(trace.means), self._rng)
        return self._build_sampled_posterior(
            GaussianDraws(trace.means if correction is None else trace.means + correction, trace.factors),
            hyperparameters,
            None,
            run,
            None if student_t_state is None else trace.nu,
        )

    def _sample_by_nuts(self) -> tuple[SampledPosterior, ClassProportions]:
        """Sample the PyMC model with nutpie, and compute the convergence diagnostics, which nutpie does not."""
        from bayesda.inference.pymc_model import build_model
        from bayesda.samplers import nuts

        units, proportions = self.model.numeric_units, self.model.proportions
        n_chains, chain_length = self.monte_carlo.n_chains, self.monte_carlo.chain_length
        gaussian_model = replace(self.model, prior=replace(self.prior, degrees_of_freedom=None))
        pymc_model = build_model(self.model, self.rows) if self.augmented_rows else build_model(gaussian_model)
        names = self.model.variable_names
        free_names = [variable.name for variable in pymc_model.free_RVs]
        compiled = nuts.compile_model(pymc_model, free_names)
        chains, sample_stats = nuts.sample_nuts(
            compiled, n_chains, chain_length, self.monte_carlo.seed, show_progress=self.verbose
        )
        trace = {
            name: np.ascontiguousarray(chains[name].values.reshape(-1, *chains[name].shape[2:])) for name in free_names
        }
        center, scale = units.space.center, units.space.scale
        covariances = trace[names.sigma].reshape(-1, *self._collapsed_statistics.scatter.shape) / np.outer(scale, scale)
        draws = GaussianDraws((trace[names.mu] - center) / scale, np.linalg.cholesky(covariances))
        run = SamplerRun(
            sample_stats, compute_diagnostics(extract_parameter_series(draws, n_chains), sample_stats["diverging"])
        )
        hyperparameters = self.prior.means.read_trace(trace, units)
        conditional_means = (
            None
            if self.augmented_rows
            else self.prior.means.compute_conditional_means(draws, hyperparameters, self.numeric_statistics, self._rng)
        )
        if isinstance(proportions, DirichletProportions):
            proportions = replace(proportions, draws=trace["pi"])
        nu = None
        if self.augmented_rows and self.student_t:
            nu = trace.get("nu", np.full(len(draws), self.student_t.nu))[:, None]
        return self._build_sampled_posterior(draws, hyperparameters, conditional_means, run, nu), proportions

    def _build_sampled_posterior(
        self,
        draws: GaussianDraws,
        hyperparameters: dict[str, Array],
        conditional_means: ConditionalMeans | None,
        run: SamplerRun,
        nu: Array | None = None,
    ) -> SampledPosterior:
        """Build the posterior from the sampler's output. If `verbose`, warn when the chains have not converged.

        If `conditional_means` is None, the distribution of the means is a point mass at each draw. `nu` (S, 1) holds
        the draws of the degrees of freedom of a Student-t likelihood.
        """
        if self.verbose:
            run.diagnostics.warn_if_not_converged(
                "Refit with a larger value of draws, specify a stronger prior, or use BayesianRDA, which needs no "
                "sampling."
            )
        is_augmented = conditional_means is None and nu is None  # Gaussian classes with imputed training values
        potential = None
        if nu is None and not self.config.needs_nuts:
            potential = self.prior.covariance.build_potential(self._collapsed_statistics)
            if is_augmented:
                potential, conditional_means = match_potential(potential, draws), match_conditional_means(draws)
        return SampledPosterior(
            draws=draws,
            nu=nu,
            run=run,
            monte_carlo=self.monte_carlo,
            prior=self.prior,
            hyperparameters=hyperparameters,
            means=conditional_means or ConditionalMeans.from_draws(draws.mean),
            potential=potential,
            is_augmented=is_augmented,
        )

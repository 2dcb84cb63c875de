"""The validated parameters of an estimator, with a resolved seed, and the choice of default priors."""

from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal

from sklearn.utils import check_random_state

from bayesda.empirical_bayes.low_variance_directions import has_uninformative_near_duplicate_columns
from bayesda.latent.student_t import StudentTModel
from bayesda.plan import defaults_to_conjugate_prior
from bayesda.priors.horseshoe import Horseshoe
from bayesda.priors.inverse_wishart import InverseWishart
from bayesda.priors.jeffreys import Jeffreys
from bayesda.priors.joint import COVARIANCE_PRIORS, get_prior_class
from bayesda.priors.lkj import LKJ
from bayesda.priors.means import NormalMeans
from bayesda.priors.proportions import Dirichlet
from bayesda.priors.student_t import StudentT
from bayesda.statistics.feature_layout import FeatureLayout
from bayesda.statistics.feature_space import FeatureSpace, StandardizedStatistics
from bayesda.statistics.sufficient_statistics import Statistics

type EstimatorKind = Literal["lda", "qda", "rda", "pymc"]

ALLOWED_PRIORS: dict[str, tuple[type, ...]] = {
    "covariance_prior": tuple(COVARIANCE_PRIORS),
    "mean_prior": (Horseshoe, NormalMeans),
    "proportion_prior": (Dirichlet,),
    "likelihood": (StudentT,),
}


@dataclass(frozen=True, kw_only=True)
class FitConfig:
    """The model and sampler settings of a fit. The fields are the estimators' arguments.

    The kinds "rda" and "pymc" (the user's `build`) have no covariance or mean prior. For the other kinds,
    `apply_default_priors` sets them; a `mean_prior` that is still None then denotes the closed form's default.
    """

    kind: EstimatorKind
    seed: int
    covariance_prior: Any = None
    mean_prior: Horseshoe | NormalMeans | None = None
    proportion_prior: Dirichlet = Dirichlet()
    likelihood: StudentT | None = None
    priors: Any = None
    sampler: str = "auto"
    draws: int | None = None
    chains: int = 4
    n_components: int | None = None
    build: Any = None
    target_accept: float = 0.8

    @classmethod
    def from_parameters(cls, kind: EstimatorKind, parameters: dict[str, Any]) -> FitConfig:
        """Validate the result of an estimator's `get_params`, and derive the seed from its `random_state`."""
        arguments = {name: value for name, value in parameters.items() if value is not None}
        random_state = arguments.pop("random_state", None)
        rng = check_random_state(random_state)
        seed = int(random_state) if isinstance(random_state, Integral) else int(rng.randint(2**31))
        config = cls(kind=kind, seed=seed, **arguments)
        config._validate()
        return config

    def apply_default_priors(
        self, n_rows: float, n_features: int, standardized: StandardizedStatistics | None = None
    ) -> FitConfig:
        """Return a copy with the unset priors chosen: LKJ, or InverseWishart if LKJ would sample or predict poorly."""
        if self.kind == "rda":
            return self
        covariance_prior = self.covariance_prior
        if covariance_prior is None:
            must_sample = isinstance(self.mean_prior, Horseshoe)
            has_too_many_features = defaults_to_conjugate_prior(n_rows, n_features) and not must_sample
            uses_closed_form = has_too_many_features or (
                self.mean_prior is None
                and standardized is not None
                and has_uninformative_near_duplicate_columns(standardized)
            )
            covariance_prior = InverseWishart() if uses_closed_form else LKJ()
        mean_prior = Horseshoe() if self.mean_prior is None and isinstance(covariance_prior, LKJ) else self.mean_prior
        return replace(self, covariance_prior=covariance_prior, mean_prior=mean_prior)

    def build_layout(self, statistics: Statistics, space: FeatureSpace) -> FeatureLayout | None:
        """Select the features that have a discrete likelihood.

        These are the indicator columns and, for QDA or a Student-t likelihood, numeric columns with two values.
        Jeffreys' prior retains the classical model where possible.
        """
        is_classical = isinstance(self.covariance_prior, Jeffreys) and self.likelihood is None
        if is_classical and self.shared:
            return None
        needs_class_variances = self.likelihood is not None or (self.kind == "qda" and not is_classical)
        return FeatureLayout.from_columns(statistics.columns, space, include_binary=needs_class_variances)

    def _validate(self) -> None:
        for name, allowed_types in ALLOWED_PRIORS.items():
            if not isinstance(prior := getattr(self, name), (*allowed_types, type(None))):
                options = " or ".join(f"{prior_type.__name__}(...)" for prior_type in allowed_types)
                raise ValueError(f"{name} must be {options}; got {prior!r}.")
        for name in ("draws", "chains", "n_components"):
            count = getattr(self, name)
            if count is not None and not (isinstance(count, Integral) and int(count) > 0):
                raise ValueError(f"{name} must be a positive integer; got {count!r}.")
        if self.kind == "pymc" and not callable(self.build):
            raise ValueError(f"build must be a function of X and y that returns a pm.Model; got {self.build!r}.")
        if not (isinstance(self.target_accept, Real) and 0 < float(self.target_accept) < 1):
            raise ValueError(f"target_accept must lie between 0 and 1; got {self.target_accept!r}.")
        if self.sampler not in ("auto", "nuts"):
            raise ValueError(f"sampler must be 'auto' or 'nuts'; got {self.sampler!r}.")
        if isinstance(self.covariance_prior, Jeffreys):
            if self.sampler == "nuts":
                raise ValueError(
                    "sampler='nuts' cannot be used with covariance_prior=Jeffreys(), because that prior is improper. "
                    "Use sampler='auto', which computes the posterior exactly."
                )
            if isinstance(self.mean_prior, Horseshoe) or any(
                value is not None for value in vars(self.mean_prior or NormalMeans()).values()
            ):
                raise ValueError(
                    "covariance_prior=Jeffreys() is flat in the means, so it cannot be combined with "
                    f"mean_prior={self.mean_prior!r}. Omit mean_prior, or use covariance_prior=InverseWishart()."
                )

    @property
    def shared(self) -> bool:
        """Return whether all classes have the same covariance."""
        return self.kind == "lda"

    @property
    def student_t_model(self) -> StudentTModel | None:
        """Return the model that downweights outlying rows, or None if the likelihood is Gaussian."""
        return None if self.likelihood is None else StudentTModel(self.likelihood.nu, self.shared)

    @property
    def is_conjugate(self) -> bool:
        """Return whether the priors give a closed-form posterior under a Gaussian likelihood."""
        return get_prior_class(self.covariance_prior).conjugate and not isinstance(self.mean_prior, Horseshoe)

    @property
    def needs_nuts(self) -> bool:
        """Return whether the default sampler does not support the prior, which makes every refit slow."""
        if self.kind in ("rda", "pymc"):
            return self.kind == "pymc"
        return get_prior_class(self.covariance_prior).needs_nuts(self.covariance_prior)

    @property
    def uses_nuts(self) -> bool:
        """Return whether the user requested NUTS, or the prior requires it."""
        return self.sampler == "nuts" or self.needs_nuts

    @property
    def is_sampled(self) -> bool:
        """Return whether the model has no closed form even for complete data."""
        return self.kind != "rda" and (self.uses_nuts or not self.is_conjugate or self.likelihood is not None)

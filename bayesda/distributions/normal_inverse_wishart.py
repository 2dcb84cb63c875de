"""The normal-inverse-Wishart distribution and its Student-t predictive (Geisser, 1964), in closed form."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg.blas import dtrsm
from scipy.spatial.distance import cdist
from scipy.special import digamma, fdtrc, gammaln, polygamma

from bayesda.distributions.gaussian import LOG_2PI, GaussianDraws, compute_predictive_inflation, draw_means
from bayesda.distributions.student_t import StudentTDensity
from bayesda.distributions.wishart import draw_inverse_wishart_factors
from bayesda.statistics.feature_space import FeatureSpace
from bayesda.statistics.marginalization import IncompleteRows, WorkingRows
from bayesda.statistics.sufficient_statistics import CANCELLATION_TOLERANCE
from bayesda.utils.arrays import Array

# Expanding a square loses digits in proportion to the squared distance of a class from the origin.
_MAX_EXPANDED_DISTANCE = 1e3


@dataclass(frozen=True)
class RowPredictiveParameters:
    """The predictive of each of n rows: leave-one-out, or marginal over its missing values.

    The arrays broadcast to (..., K, n). `distances` are (z - location)' Psi^-1 (z - location): the squared Mahalanobis
    distances divided by about `predictive_df`. They are NaN for a left-out row whose removal lowers the rank.
    """

    distances: Array
    log_det: Array
    predictive_df: Array
    kappa: Array
    n_features: int | Array

    def select_shrinkage(self, index: int) -> RowPredictiveParameters:
        """Return the parameters for the shrinkage at `index` on the first axis."""
        return replace(
            self, distances=self.distances[index], log_det=self.log_det[index], predictive_df=self.predictive_df[index]
        )

    def replace_df(self, df: Array) -> RowPredictiveParameters:
        """Return t distributions with the same scale matrices and `df` degrees of freedom."""
        ratio = df / self.predictive_df
        log_det = self.log_det + self.n_features * np.log(ratio)
        return replace(self, distances=self.distances / ratio, log_det=log_det, predictive_df=df)

    @property
    def f_ratio(self) -> Array:
        """Return the distances, scaled to follow F(n_features, predictive_df) for a member of the class."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.distances / compute_predictive_inflation(self.kappa) * self.predictive_df / self.n_features

    def compute_tail_probability(self) -> Array:
        """Return the predictive probability of a larger distance. It is 1 for a row with no observed feature."""
        return np.where(self.n_features, fdtrc(self.n_features, self.predictive_df, self.f_ratio), 1)

    def compute_log_density(self, tail_df: float | None = None) -> Array:
        """Return the log density. See `NormalInverseWishart.compute_predictive` for `tail_df`.

        It is not finite where the leave-one-out posterior is improper.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            student_t = _build_student_t(self.predictive_df, tail_df, self.log_det, self.kappa, self.n_features)
            return student_t.logpdf(self.distances[..., None])[..., 0]


def _build_student_t(
    predictive_df: Array, tail_df: float | None, log_det: Array, kappa: Array, p: int | Array
) -> StudentTDensity:
    df = predictive_df if tail_df is None else np.full_like(predictive_df, tail_df)
    return StudentTDensity.from_scale(df, log_det, compute_predictive_inflation(kappa) * (df / predictive_df), p)


@dataclass(frozen=True, kw_only=True)
class NormalInverseWishart:
    """A posterior over K class means and G covariances.

        Sigma_g ~ InverseWishart(shrinkage_g + n_obs_g + p + 1, Psi_g),   Psi_g = W_g + shrinkage_g diag(target_g)
        mu_k | Sigma ~ Normal(location_k, Sigma / kappa_k)

    The scatter W is stored as its eigenvalues relative to the target, so a new shrinkage needs no decomposition:

        Psi^-1 = axes' diag(1 / (eigenvalues + shrinkage)) axes

    Attributes
    ----------
    location, kappa
        (K, q) and (K,).
    axes, eigenvalues, target
        (G, q, q), (G, q) and (G, q).
    n_obs
        (G,): the degrees of freedom that the rows add. Under Jeffreys' prior it is p + 1 lower, and may be negative.
    shrinkage
        (G,). For `compute_distances` and `compute_predictive` it may be (L, G), to score L posteriors at once.
    n_features
        p. If it exceeds q, the remaining directions (the null space) have no scatter, and the target of the last axis.
    """

    location: Array
    kappa: Array
    axes: Array
    eigenvalues: Array
    target: Array
    n_obs: Array
    shrinkage: Array
    n_features: int

    @classmethod
    def from_scatter(
        cls, scatter: Array, *, location: Array, kappa: Array, target: Array, n_obs: Array, n_features: int
    ) -> NormalInverseWishart:
        """Decompose `scatter` (G, q, q). The shrinkage starts at 0."""
        inverse_sd = target**-0.5
        scaled = scatter * inverse_sd[:, :, None]
        scaled *= inverse_sd[:, None, :]
        eigenvalues, vectors = np.linalg.eigh(scaled)
        return cls(
            location=np.ascontiguousarray(location),
            kappa=kappa,
            axes=np.ascontiguousarray(vectors.mT * inverse_sd[:, None, :]),
            eigenvalues=np.maximum(eigenvalues, 0),
            target=np.ascontiguousarray(target),
            n_obs=n_obs,
            shrinkage=np.zeros(len(scatter)),
            n_features=n_features,
        )

    def replace_shrinkage(self, shrinkage: Array | float) -> NormalInverseWishart:
        """Return a copy with `shrinkage`, which broadcasts against (G,)."""
        return replace(self, shrinkage=shrinkage * np.ones(self.n_groups))

    @property
    def n_groups(self) -> int:
        """Return G, the number of covariances."""
        return len(self.axes)

    @property
    def n_null_dims(self) -> int:
        """Return p - q, the dimension of the null space of wide data."""
        return self.n_features - self.location.shape[1]

    @property
    def predictive_df(self) -> Array:
        """Return the degrees of freedom (G,) of the predictive t: `wishart_df` - p + 1."""
        return self.shrinkage + self.n_obs + 2

    @property
    def wishart_df(self) -> Array:
        """Return the degrees of freedom (G,) of the inverse Wishart."""
        return self.predictive_df + self.n_features - 1

    @property
    def _spectrum(self) -> Array:
        """Return the eigenvalues (..., G, q) of Psi, relative to the target."""
        return self.eigenvalues + self.shrinkage[..., None]

    @property
    def _null_scale(self) -> Array:
        """Return the eigenvalue (..., G) of Psi in the null space."""
        return self.shrinkage * self.target[:, -1]

    def compute_log_det_scale(self) -> Array:
        """Return log|Psi| (..., G), over all p dimensions."""
        log_det = np.log(self.target * self._spectrum).sum(axis=-1)
        return log_det + self.n_null_dims * np.log(self._null_scale) if self.n_null_dims else log_det

    def compute_log_marginal_likelihood(self) -> float:
        """Return log p(rows) under a proper prior, omitting terms that depend only on the counts and kappa.

        With prior parameters nu_0 and Psi_0, each covariance adds

            log[Gamma_p(nu / 2) / Gamma_p(nu_0 / 2)] + nu_0 / 2 log|Psi_0| - nu / 2 log|Psi|
        """
        half_df = (self.wishart_df[:, None] - np.arange(self.n_features)) / 2
        log_gamma_ratio = (gammaln(half_df) - gammaln(half_df - self.n_obs[:, None] / 2)).sum(axis=1)
        log_det_ratio = np.log1p(self.eigenvalues / self.shrinkage[:, None]).sum(axis=1)
        prior_df = self.wishart_df - self.n_obs
        return float(
            (log_gamma_ratio - (prior_df * log_det_ratio + self.n_obs * self.compute_log_det_scale()) / 2).sum()
        )

    def compute_scale_factor(self) -> Array:
        """Return F (G, q, q) with F F' = Psi."""
        return self.target[:, :, None] * self.axes.mT * np.sqrt(self._spectrum)[:, None, :]

    def compute_triangular_whitener(self) -> Array:
        """Return the upper-triangular R (G, q, q) with R'R = Psi^-1."""
        return np.linalg.qr(self.axes / np.sqrt(self._spectrum)[..., None], mode="r")

    def compute_distances(self, z: Array) -> Array:
        """Return (z - location_k)' Psi^-1 (z - location_k) for rows `z` (n, q), shaped (K, n) or (L, K, n)."""
        n_groups, q, _ = self.axes.shape
        weights = (1 / self._spectrum).reshape(-1, n_groups, q)
        rotated = self.axes.reshape(-1, q) @ z.T
        centers = np.matvec(self.axes, self.location)
        if n_groups == 1 and (squared_norms := weights[:, 0] @ (centers**2).T).max() < _MAX_EXPANDED_DISTANCE:
            # One covariance: expand the square, and all the classes share its costly term.
            distances = (-2 * weights * centers) @ rotated
            distances += weights @ np.square(rotated, out=rotated)
            distances += squared_norms[:, :, None]
            np.maximum(distances, 0, out=distances)
        else:
            rotated = rotated.reshape(n_groups, q, -1)
            centered = np.subtract(rotated, centers[:, :, None], out=rotated if n_groups > 1 else None)
            distances = (weights.swapaxes(0, 1) @ np.square(centered, out=centered)).swapaxes(0, 1)
        return distances if self.shrinkage.ndim == 2 else distances[0]

    def compute_predictive(self, tail_df: float | None = None) -> StudentTDensity:
        """Return each class's predictive: t(predictive_df, location, (1 + 1 / kappa) Psi / predictive_df).

        With `tail_df`, keep that scale matrix but use these degrees of freedom.
        """
        return _build_student_t(self.predictive_df, tail_df, self.compute_log_det_scale(), self.kappa, self.n_features)

    def compute_row_predictive(self, z: WorkingRows) -> RowPredictiveParameters:
        """Return the predictive of each row's observed features. A marginal of a t has the same degrees of freedom."""
        df, kappa, log_det = self.predictive_df[..., None], self.kappa[:, None], self.compute_log_det_scale()[..., None]
        if not isinstance(z, IncompleteRows):
            return RowPredictiveParameters(self.compute_distances(z), log_det, df, kappa, self.n_features)
        q = self.location.shape[1]
        precision = (self.axes.mT / self._spectrum[..., None, :]) @ self.axes
        centers = np.tile(self.location.reshape(self.n_groups, -1, q), (self.shrinkage.size // self.n_groups, 1, 1))
        marginal = z.compute_marginal_correction(precision.reshape(-1, q, q), centers)
        distances = self.compute_distances(z.zero_filled)
        distances = np.maximum(distances - marginal.reduction.reshape(distances.shape), 0)
        return RowPredictiveParameters(
            distances, log_det + marginal.log_det.reshape(*log_det.shape[:-1], -1), df, kappa, z.n_observed
        )

    def mean_covariance(self) -> Array:
        """Return E[Sigma] = Psi / (wishart_df - p - 1), shaped (G, q, q), or Psi where that mean does not exist."""
        factor = self.compute_scale_factor()
        divisor = self.predictive_df - 2
        return factor @ factor.mT / np.where(divisor > 0, divisor, 1)[:, None, None]

    def mean_precision(self) -> Array:
        """Return E[Sigma^-1] = wishart_df Psi^-1, (G, q, q)."""
        return (self.axes.mT * (self.wishart_df[:, None] / self._spectrum)[:, None, :]) @ self.axes

    def mean_log_det(self) -> Array:
        """Return E[log|Sigma|] = log|Psi| - sum_{j<p} E[log chi^2(wishart_df - j)], shaped (G,)."""
        half_df = (self.wishart_df[:, None] - np.arange(self.n_features)) / 2
        return self.compute_log_det_scale() - (digamma(half_df) + np.log(2)).sum(axis=1)

    def downdate(self, z: Array, codes: Array, weights: Array, pooling: float = 0.0) -> RowPredictiveParameters:
        """Remove `weights` (n,) of each training row z_i, of class c = codes_i, in turn.

        With d_k = z_i - location_k and r = kappa_c / (kappa_c - weight), the true class's d_c becomes r d_c,
        and Psi loses gain d_c d_c' with gain = weight r. By Sherman and Morrison's formula,

            |Psi| is multiplied by  ratio = 1 - gain d_c' Psi^-1 d_c
            d_k' Psi^-1 d_k gains   gain (d_k' Psi^-1 d_c)^2 / ratio

        If the covariances are per class, those of the other classes lose the fraction `pooling` of the same terms.
        """
        row_indices = np.arange(len(z))
        is_true_class = codes == np.arange(len(self.kappa))[:, None]
        fractions = np.where(is_true_class, 1, 1 if self.n_groups == 1 else pooling)
        kappa = self.kappa[:, None] - is_true_class * weights
        distances = self.compute_distances(z)
        true_class_distance = distances[codes, row_indices]
        if pooling:  # in the metric of each class
            centered = replace(self, location=np.zeros_like(self.location))
            true_class_distance = centered.compute_distances(z - self.location[codes])
        # By the law of cosines.
        cross_product = (distances + true_class_distance - self.compute_distances(self.location)[:, codes]) / 2
        with np.errstate(divide="ignore", invalid="ignore"):
            kappa_ratio = self.kappa[codes] / kappa[codes, row_indices]
            gain = fractions * weights * kappa_ratio
            determinant_ratio = 1 - gain * true_class_distance
            determinant_ratio[~(determinant_ratio > CANCELLATION_TOLERANCE)] = np.nan
            distances = distances + gain * cross_product**2 / determinant_ratio
            distances *= np.where(is_true_class, kappa_ratio**2, 1)
        return RowPredictiveParameters(
            distances=distances,
            log_det=self.compute_log_det_scale()[:, None] + np.log(determinant_ratio),
            predictive_df=self.predictive_df[:, None] - fractions * weights,
            kappa=kappa,
            n_features=self.n_features,
        )

    def draw(self, n_draws: int, rng: np.random.Generator) -> GaussianDraws:
        """Draw independent samples. For wide data, only the block of Sigma^-1 on `axes` is drawn, as scores require."""
        factor = draw_inverse_wishart_factors(self.compute_scale_factor(), self.wishart_df, n_draws, rng)
        mean = draw_means(self.location, self.kappa, factor, rng)
        if not self.n_null_dims:
            return GaussianDraws(mean, factor)
        # The null space adds thousands of log chi-squared terms to log|Sigma|, whose sum is approximately normal.
        half_df = (self.wishart_df[:, None] - np.arange(factor.shape[-1], self.n_features)) / 2
        log_gammas = rng.normal(
            digamma(half_df).sum(axis=1), np.sqrt(polygamma(1, half_df).sum(axis=1)), (n_draws, self.n_groups)
        )
        log_det = self.n_null_dims * (np.log(self._null_scale / 2) + LOG_2PI) - log_gammas
        mean_distance = rng.chisquare(self.n_null_dims, mean.shape[:2]) / self.kappa
        return GaussianDraws(mean, factor, np.broadcast_to(log_det, mean_distance.shape), mean_distance)

    def draw_feature_means(self, n_draws: int, space: FeatureSpace, rng: np.random.Generator) -> Array:
        """Draw the standardized means (S, K, p) exactly. They are matrix-t, so no Sigma is drawn."""
        n_classes, q = self.location.shape
        axis_noise = rng.standard_normal((n_classes, n_draws, q)) @ self.compute_scale_factor().mT
        noise = space.to_features(axis_noise.swapaxes(0, 1))  # Normal(0, Psi)
        if self.n_null_dims:
            noise += space.draw_null_space_noise((n_draws, n_classes), rng) * np.sqrt(self._null_scale)[:, None]
        if self.n_groups == 1:  # the shared Sigma makes the class means dependent
            df = self.predictive_df + n_classes - 1
            noise = draw_inverse_wishart_factors(np.eye(n_classes)[None], df, n_draws, rng)[:, 0] @ noise
        else:
            noise /= np.sqrt(rng.chisquare(self.predictive_df, (n_draws, n_classes)))[..., None]
        noise /= np.sqrt(self.kappa)[:, None]
        noise += space.to_features(self.location)
        return noise

    def draw_scores_about(
        self, central_scores: Array, student_t: StudentTDensity, draws: GaussianDraws, z: WorkingRows
    ) -> Array:
        """Return scores (K, n, S) that vary like those of `draws`, about the `central_scores` (K, n) of `student_t`.

        This is for rules that are not a draw's Gaussian density: heavy tails, a temperature, or wide data. A draw's
        deviation from the mean score is about -wishart_df / 2 times a change in distance, so it is scaled by the decay
        rate of `student_t` divided by wishart_df / 2. The deviation common to all classes uses the best class's rate.
        """
        distances = self.compute_row_predictive(z).distances
        deviations = draws.compute_scores(z)
        deviations -= deviations.mean(axis=-1, keepdims=True)
        relative_decay = (student_t.compute_decay_rate(distances) / (self.wishart_df[:, None] / 2))[..., None]
        best_class_index = (central_scores.argmax(axis=0), np.arange(len(z)))
        common_deviation = deviations[best_class_index]
        return (
            central_scores[..., None]
            + relative_decay * (deviations - common_deviation)
            + relative_decay[best_class_index] * common_deviation
        )


def compute_row_predictive_from_scatter(
    z: Array,
    shrinkages: Array,
    scatter: Array,
    *,
    location: Array,
    kappa: Array,
    target: Array,
    n_obs: Array,
    n_features: int,
) -> RowPredictiveParameters:
    """Return the predictive of complete rows `z` under L `shrinkages` (L, 1), by Cholesky factorization.

    The result equals that of `NormalInverseWishart.from_scatter` followed by `compute_row_predictive`.
    """
    n_groups, q = target.shape
    distances, log_det = np.empty((len(shrinkages), len(location), len(z))), np.empty((len(shrinkages), n_groups, 1))
    for g in range(n_groups):
        points, prior_diagonals = np.vstack([z, location[g::n_groups]]).T, shrinkages * target[g]
        scales = np.tile(scatter[g], (len(prior_diagonals), 1, 1))
        scales[:, np.arange(q), np.arange(q)] += prior_diagonals
        factors = np.linalg.cholesky(scales)
        for index, factor in enumerate(factors):
            whitened = dtrsm(1.0, factor.T, points, trans_a=True).T  # solve_triangular's checks would take longer
            distances[index, g::n_groups] = cdist(whitened[len(z) :], whitened[: len(z)], "sqeuclidean")
        log_diagonals = np.log(factors.diagonal(axis1=1, axis2=2))
        log_det[:, g, 0] = 2 * log_diagonals.sum(axis=1) + (n_features - q) * np.log(prior_diagonals[:, -1])
    return RowPredictiveParameters(distances, log_det, (shrinkages + n_obs + 2)[..., None], kappa[:, None], n_features)

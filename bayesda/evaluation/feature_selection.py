"""Selection of the smallest feature subset that predicts about as well as the best one.

The search is repeated inside each fold, and the user's model is fitted to that fold's top-ranked columns. The log-loss
of each subset size therefore measures the complete procedure on new rows, without selection bias.
"""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bayesda.dataset.replicates import Replicates
from bayesda.dataset.source import InMemorySource
from bayesda.evaluation.cross_validation_data import CrossValidationData
from bayesda.evaluation.forward_search import ForwardSearch
from bayesda.evaluation.simulated_cv import REFIT_DRAW_COUNT
from bayesda.inference.config import FitConfig
from bayesda.inference.entry_points import fit_without_diagnostics
from bayesda.resampling.cross_validation import Fold, cross_validate
from bayesda.resampling.folds import N_FOLDS
from bayesda.scoring.display import Report, Section
from bayesda.scoring.intervals import SIGNIFICANT_Z_SCORE
from bayesda.scoring.probabilities import compute_log_proba
from bayesda.statistics.weights import normalize_within_classes
from bayesda.tables.levels import get_level_indices
from bayesda.tables.table import read_table
from bayesda.utils.arrays import Array
from bayesda.utils.constants import EVALUATION_ROW_COUNT, SUBSAMPLE_ROW_COUNT
from bayesda.utils.messages import format_names
from bayesda.utils.progress import progress_bar

# Subset sizes are consecutive up to 12, then grow geometrically up to `max_features`.
_MAX_CONSECUTIVE_SIZE, _SIZE_GROWTH_FACTOR, _DEFAULT_MAX_FEATURES = 12, 1.3, 50
# The search stops after this many sizes without improvement, unless the full feature set is significantly better.
_MAX_STEPS_WITHOUT_IMPROVEMENT = 4
# A subset whose log-loss is within this many nats per row of the best is considered equivalent.
_NEGLIGIBLE_LOSS = 0.01
_HALF_SAMPLE_COUNT = 20
# With this many observations a fifth can be held out, so the folds are merged in pairs, which halves the run time.
_MIN_OBSERVATIONS_FOR_FIVE_FOLDS = 150


@dataclass(frozen=True, repr=False, eq=False)
class Selection(Report):
    """The selected features and their cross-validated performance, as returned by `bayesda.select_features`.

    Attributes
    ----------
    selected : list
        The names of the selected columns, in the order in which they were added. For a table without column names,
        these are positions.
    path : DataFrame
        One row for each number of features, with the cross-validated `log_loss`, its standard error `se`, and the
        `error` rate. `features` lists the columns that the search on all rows adds at that step. If it adds exactly
        one, `stability` is the stability of that feature.
    stability : Series
        For each feature, the fraction of random half-samples in which the search selects it, given the same number of
        steps. Redundant features divide that fraction among themselves.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from bayesda import BayesianLDA, Jeffreys, select_features
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> select_features(BayesianLDA(Jeffreys()), X, y).path.index.tolist()
    [0, 1, 2, 3, 4]
    """

    selected: list[Any]
    path: pd.DataFrame
    stability: pd.Series

    def _sections(self) -> tuple[str, list[Section]]:
        title = (
            f"Forward selection chose {len(self.selected)} of the {len(self.stability)} features: "
            f"{format_names(self.selected, 12)}."
        )
        if not self.selected:
            title = (
                "No features were selected, because no subset predicts significantly better than the class proportions."
            )
        formatted_path = self.path.round(6).assign(features=[format_names(names, 2) for names in self.path["features"]])
        heading = (
            "The log-loss, its standard error (se) and the error rate are cross-validated, with the selection repeated "
            "in each fold.\nThe stability is the fraction of random half-samples in which the feature was selected."
        )
        return title, [(heading, formatted_path)]


@dataclass(frozen=True)
class _SubsetEvaluator:
    """An evaluator of column subsets that refits the user's model in each fold."""

    config: FitConfig
    cv_data: CrossValidationData
    folds: Array
    data: Array | pd.DataFrame

    @classmethod
    def from_config(cls, config: FitConfig, cv_data: CrossValidationData) -> _SubsetEvaluator:
        """Build the evaluator. `config.priors` is ignored, because rows are scored in their observed proportions."""
        table = cv_data.source.table
        data = table.data
        if isinstance(data, pd.DataFrame):  # within a fold, a text column could be mistaken for identifiers
            data = data.copy(deep=False)
            for name in table.columns.text_names:
                column_index, levels = table.columns.input_names.index(name), table.columns.levels[name]
                level_indices = get_level_indices(data.iloc[:, column_index], levels)
                data.isetitem(column_index, pd.Categorical.from_codes(level_indices, levels))
        folds = cv_data.folds
        if len(folds) == N_FOLDS and cv_data.groups.n_observations >= _MIN_OBSERVATIONS_FOR_FIVE_FOLDS:
            folds = folds.reshape(2, N_FOLDS // 2, -1).sum(axis=0)
        refit_config = replace(config, priors=None, n_components=None, sampler="auto", chains=2, draws=REFIT_DRAW_COUNT)
        return cls(refit_config, cv_data, folds, data)

    def _select_cells(self, rows: Array, columns: list[int]) -> Any:
        return (
            self.data.iloc[rows, columns] if isinstance(self.data, pd.DataFrame) else self.data[np.ix_(rows, columns)]
        )

    def score_fold(self, holdout_weights: Array, columns: list[int]) -> Array:
        """Return the log probabilities (held-out rows, K) of a fold, from a refit to `columns`."""
        scores = self.cv_data.compute_baseline_scores()[holdout_weights > 0]
        if not columns:  # every column is constant in this fold's training rows
            return scores
        weights = self.cv_data.rows.weights - holdout_weights
        training_indices = np.flatnonzero(weights > 0)
        try:
            fit = fit_without_diagnostics(
                self.config,
                self._select_cells(training_indices, columns),
                *self.cv_data.get_fit_arguments(training_indices, weights),
            )
        except ValueError as error:
            raise ValueError(
                f"The model cannot be refitted to {len(columns)} of the columns in one cross-validation fold. "
                f"If a prior has a value for each column, give those values by column name. {error}"
            ) from error
        with warnings.catch_warnings(action="ignore"):  # unseen levels; noise, which only worsens the score
            log_proba = compute_log_proba(
                fit, read_table(self._select_cells(np.flatnonzero(holdout_weights), columns), fit.columns)
            )
        is_fitted_class = np.isin(self.cv_data.labels, fit.labels)
        scores[:, is_fitted_class] = log_proba + np.log(np.exp(scores[:, is_fitted_class]).sum(axis=1, keepdims=True))
        return scores


@dataclass
class _SelectionPath:
    """Held-out log probabilities (n, K), keyed by the number of features."""

    cv_data: CrossValidationData
    scores: dict[int, Array]

    def compute_losses(self, size: int) -> Array:
        return -self.scores[size][np.arange(len(self.cv_data.rows)), self.cv_data.rows.codes]

    def compute_mean_and_se(self, values: Array) -> tuple[float, float]:
        groups = self.cv_data.groups
        return float(np.average(values, weights=groups.weights)), groups.compute_standard_error(
            values
        ) / groups.weights.sum()

    def find_best_size(self, sizes: list[int]) -> int:
        return min(sizes, key=lambda size: self.compute_mean_and_se(self.compute_losses(size))[0])

    def is_noninferior(self, size: int, reference: int) -> bool:
        """Apply Breiman's one-standard-error rule, unless `reference` is significantly better in a paired test."""
        excess, se = self.compute_mean_and_se(self.compute_losses(size) - self.compute_losses(reference))
        margin = min(self.compute_mean_and_se(self.compute_losses(reference))[1], SIGNIFICANT_Z_SCORE * se)
        return excess <= max(margin, _NEGLIGIBLE_LOSS)

    def select_size(self) -> int:
        sizes = sorted(self.scores)
        best = self.find_best_size(sizes)
        gain, se = self.compute_mean_and_se(self.compute_losses(0) - self.compute_losses(best))
        return (
            0 if gain <= SIGNIFICANT_Z_SCORE * se else next(size for size in sizes if self.is_noninferior(size, best))
        )

    def tabulate(self) -> pd.DataFrame:
        rows = {
            size: [
                *self.compute_mean_and_se(self.compute_losses(size)),
                self.compute_mean_and_se(scores.argmax(axis=1) != self.cv_data.rows.codes)[0],
            ]
            for size, scores in sorted(self.scores.items())
        }
        return pd.DataFrame.from_dict(rows, orient="index", columns=["log_loss", "se", "error"]).rename_axis(
            "n_features"
        )


def _list_subset_sizes(max_size: int) -> list[int]:
    sizes = list(range(1, min(max_size, _MAX_CONSECUTIVE_SIZE) + 1))
    while sizes and sizes[-1] < max_size:
        sizes.append(min(round(sizes[-1] * _SIZE_GROWTH_FACTOR), max_size))
    return sizes


def _compute_selection_path(
    evaluator: _SubsetEvaluator, orders: list[list[int]], all_columns: list[int] | None
) -> _SelectionPath:
    """Score `all_columns`, unless it is None, and then growing prefixes of each fold's column ranking in `orders`."""
    cv_data = evaluator.cv_data
    path = _SelectionPath(cv_data, {0: cv_data.compute_baseline_scores()})
    sizes = [
        size for size in _list_subset_sizes(min(map(len, orders))) if all_columns is None or size < len(all_columns)
    ]
    with progress_bar("Selecting features") as advance:

        def score_size(size: int, subsets: list[list[int]]) -> None:
            def score_fold(fold: Fold) -> tuple[Array]:
                return (evaluator.score_fold(fold.holdout_weights, sorted(subsets[fold.position])),)

            path.scores[size] = cross_validate(
                evaluator.folds, score_fold, "Refitting", cv_data.compute_baseline_scores()
            )[0]
            advance(1 / (len(sizes) + 1))

        if all_columns is not None:
            score_size(len(all_columns), [all_columns if order else [] for order in orders])
        for step, size in enumerate(sizes, 1):
            score_size(size, [order[:size] for order in orders])
            scored_sizes = [0, *sizes[:step]]
            has_stalled = step >= _MAX_STEPS_WITHOUT_IMPROVEMENT and path.is_noninferior(
                path.find_best_size(scored_sizes[:-_MAX_STEPS_WITHOUT_IMPROVEMENT]), path.find_best_size(scored_sizes)
            )
            if has_stalled and path.select_size() <= size:
                break
    return path


def _draw_half_samples(cv_data: CrossValidationData, seed: int) -> list[Array]:
    """Return row masks (n,) for random halves of each class's observations, in complementary pairs."""
    ids, rng = cv_data.groups.ids, np.random.default_rng(seed)
    strata = np.zeros(cv_data.groups.n_groups, int)
    strata[ids[cv_data.rows.weights > 0]] = cv_data.groups.compute_strata()[cv_data.rows.weights > 0]
    halves = []
    for _ in range(_HALF_SAMPLE_COUNT // 2):
        is_in_first_half = (np.argsort(np.lexsort((rng.random(len(strata)), strata))) % 2 == 0)[ids]
        halves += [is_in_first_half, ~is_in_first_half]
    return halves


@progress_bar("Selecting features")
def run_feature_selection(
    config: FitConfig, X: Any, y: Any, sample_weight: Any, groups: Any, max_features: int | None
) -> Selection:
    """Run the cross-validated forward selection. See `bayesda.select_features`."""
    if max_features is not None and not (isinstance(max_features, int | np.integer) and max_features > 0):
        raise ValueError(f"max_features must be a positive integer; got {max_features!r}.")
    cv_data = CrossValidationData.from_source(InMemorySource.read(X, y, sample_weight, groups=groups)).subsample_groups(
        EVALUATION_ROW_COUNT, SUBSAMPLE_ROW_COUNT
    )
    rows, table = cv_data.rows, cv_data.source.table
    columns = table.columns
    fitted_weights = normalize_within_classes(rows.weights, rows.codes)
    if groups is not None:
        fitted_weights *= Replicates.estimate(rows).compute_weight_factors(replace(rows, weights=fitted_weights))
    weight_factors = fitted_weights / np.where(rows.weights > 0, rows.weights, 1)
    search = ForwardSearch.from_rows(rows, columns, has_class_variances=not config.shared)
    max_size = max_features or _DEFAULT_MAX_FEATURES
    evaluator = _SubsetEvaluator.from_config(config, cv_data)
    orders = [
        search.rank_columns((rows.weights - holdout_weights) * weight_factors, max_size)
        for holdout_weights in evaluator.folds
    ]
    usable_columns = np.unique(columns.input_indices[search.rows.values.any(axis=0)]).tolist()
    all_columns = usable_columns if max_features is None or max_features >= len(usable_columns) else None
    path = _compute_selection_path(evaluator, orders, all_columns)

    size, frame = path.select_size(), path.tabulate()
    ranking_length = max(n for n in frame.index if n - 1 in frame.index or n <= min(max_size, len(usable_columns) - 1))
    order = search.rank_columns(fitted_weights, ranking_length)
    order += [] if all_columns is None else np.setdiff1d(all_columns, order).tolist()
    stability = np.zeros(len(columns.input_names))
    if size == len(usable_columns):  # all columns were selected
        stability[usable_columns] = 1
    else:
        halves = _draw_half_samples(cv_data, config.seed)
        selected_indices = [j for half in halves for j in search.rank_columns(fitted_weights * half, size)]
        stability += np.bincount(selected_indices, minlength=len(stability)) / len(halves)

    names = table.column_labels if columns.has_names else list(range(len(columns.input_names)))
    added_indices = [order[start:end] for start, end in zip([0, *frame.index], frame.index, strict=False)]
    frame["features"] = [[names[j] for j in indices] for indices in added_indices]
    frame["stability"] = [stability[indices[0]] if size and len(indices) == 1 else np.nan for indices in added_indices]
    stability_series = pd.Series(stability, pd.Index(names, name="feature", tupleize_cols=False), name="stability")
    return Selection(
        [names[j] for j in order[:size]], frame, stability_series.sort_values(ascending=False, kind="stable")
    )

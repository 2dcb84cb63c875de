import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.text import Text
from numpy.testing import assert_allclose

import bayesda
from bayesda import plots
from bayesda.plots.drawing import COLORS
from tests import datasets
from tests.datasets import LDA, convert_to_pandas, make_unbalanced_dataset


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


@pytest.mark.parametrize("sizes", [(30, 40), (25, 40, 18)])
def test_plots_use_passed_axes_and_escape_labels(make_kind, sizes):
    X, y = convert_to_pandas(*make_unbalanced_dataset(sizes))
    X, y = X.rename(columns={"f0": r"$\bad{$"}), y.replace("oak", r"_$\worse{$")
    model = make_kind().fit(X, y)
    report = bayesda.evaluate(model, X, y, pos_label=r"_$\worse{$")
    figure, axes = plt.subplots(5)
    calls = [
        (plots.regions, model, X, y),
        (plots.canonical, model, X, y),
        (plots.roc, report),
        (plots.thresholds, report),
        (plots.coefficients, model),
    ]
    for ax, (plot, *arguments) in zip(axes, calls, strict=True):
        assert plot(*arguments, ax=ax) is ax
    figure.canvas.draw()  # fails if a label is parsed as mathematics
    assert r"_\$\worse{\$" in [text.get_text() for text in axes[0].get_legend().get_texts()]
    plt.close(figure)


def test_regions_boundary_has_even_odds(ax):
    X, y = make_unbalanced_dataset((30, 40), 2)
    model = LDA().fit(X, y)
    line = next(c for c in plots.regions(model, X, y, ax=ax).collections if not getattr(c, "filled", True))
    assert_allclose(model.predict_proba(line.get_paths()[0].vertices), 0.5, atol=0.01)


def test_regions_integer_feature_matches_name_before_index(ax):
    X, y = make_unbalanced_dataset(p=3)
    table = pd.DataFrame(X, columns=[2, 0, 1])
    plots.regions(LDA().fit(table, y), table, y, features=[0, 1], ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("0", "1")
    assert ax.get_xlim()[1] > X[:, 1].max() > X[:, 0].max()


def test_canonical_ellipse_covers_ci_prob(ax):
    X, y = make_unbalanced_dataset((1500, 1500, 1500), spread=0)
    model = LDA().fit(X, y)
    ellipse = plots.canonical(model, X, y, ci_prob=0.7, ax=ax).lines[1].get_path()
    assert ellipse.contains_points(model.transform(X[y == 1])).mean() == pytest.approx(0.7, abs=0.04)


def test_coefficients_equal_log_odds_per_sd(ax):
    X, y = make_unbalanced_dataset((300, 400), spread=0)
    model = LDA().fit(X, y)
    actual = plots.coefficients(model, 1, 0, ax=ax).lines[-1].get_xdata()
    assert_allclose(np.sort(actual), np.sort(model.coef_[0] * np.sqrt(np.diag(model.covariance_))), atol=0.03)


def test_canonical_marks_unlabeled_rows_and_avoids_label_overlap():
    X, y = datasets.make_unbalanced_dataset((8,) * 40, p=5, spread=0)
    names = np.array([f"site ${k}" for k in y], object)
    model = datasets.LDA(bayesda.Jeffreys()).fit(X, names)
    names[:3] = None, np.nan, ""
    ax = plots.canonical(model, X, names)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["unknown", "contains 89% of\nthe fitted class"]
    np.testing.assert_allclose(ax.collections[-1].get_offsets(), model.transform(X[:3])[:, :2])
    ax.figure.draw_without_rendering()
    boxes = [Text.get_window_extent(text) for text in ax.texts]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 43
    assert len(plots.canonical(model, X[:7]).collections[-1].get_offsets()) == 7
    assert len(plots.regions(model, X[3:], names[3:]).get_legend().get_texts()) == 41


@pytest.mark.parametrize("sizes", [(30, 40), (25, 40, 18)])
def test_canonical_names_unknowns_by_index_or_group(sizes):
    X, y = convert_to_pandas(*make_unbalanced_dataset(sizes))
    model = LDA(bayesda.Jeffreys()).fit(X, y)
    ax = plots.canonical(model, X, y.mask(y.index.isin(["row3", "row8"])))
    assert [text.get_text() for text in ax.texts] == ["row3", "row8"]
    assert_allclose([text.xy[0] for text in ax.texts], model.transform(X.iloc[[3, 8]])[:, 0])
    assert [text.get_text() for text in plots.canonical(model, X[:2], groups=["$a", "b"]).texts] == [r"\$a", "b"]
    assert not plots.canonical(model, X).texts
    plt.close("all")


@pytest.mark.parametrize("sizes", [(30, 40), (25, 40, 18)])
def test_canonical_names_replicates_once(ax, sizes):
    X, y = make_unbalanced_dataset(sizes)
    model = LDA(bayesda.Jeffreys()).fit(X, y)
    plots.canonical(model, X[:40], groups=["b", "a"] * 20, ax=ax)
    assert [text.get_text() for text in ax.texts] == ["b", "a"]
    assert_allclose([text.xy[0] for text in ax.texts], model.transform(X[:40])[:, 0].reshape(-1, 2).mean(axis=0))
    assert len(ax.collections[-1].get_offsets()) == 40


def test_canonical_shows_requested_variates(ax):
    X, y = make_unbalanced_dataset((20,) * 4)
    model = LDA(bayesda.Jeffreys()).fit(X, y)
    plots.canonical(model, X, variates=(3, 1), ax=ax)
    assert_allclose(ax.collections[-1].get_offsets(), model.transform(X)[:, [2, 0]])
    assert ax.get_xlabel().startswith(f"Canonical variate 3 ({model.explained_variance_ratio_[2]:.0%}")
    assert plots.canonical(model, X, y, variates=[3]).get_xlabel() == "Canonical variate 3"
    for variates in [(0, 1), (1, 4), (2, 2), (1, 2, 3), (), (1.0, 2.0)]:
        with pytest.raises(ValueError, match="variates must be one or two different integers from 1 to 3"):
            plots.canonical(model, X, y, variates=variates)
    X, y = datasets.make_wide_dataset((10,) * 4, 100)
    wide_ax = plots.canonical(LDA(bayesda.InverseWishart()).fit(X, y), X, y, variates=(1, 3))
    assert wide_ax.get_ylabel() == "Canonical variate 3, held out"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({"pos_label": [1, 2], "priors": 0.2}, "prevalence of 20%"), ({"priors": "equal"}, "in priors"), ({}, "interval")],
)
def test_calibration_legend_states_reweighting(ax, arguments, expected):
    X, y = make_unbalanced_dataset()
    plots.calibration(bayesda.evaluate(LDA(bayesda.Jeffreys()).fit(X, y), X, y, **arguments), ax=ax)
    assert expected in ax.get_legend().get_texts()[-1].get_text()


def test_canonical_student_t_ellipse_covers_ci_prob(ax):
    rng, y = np.random.default_rng(0), np.arange(3000) % 3
    X = rng.normal(size=(3000, 2)) / np.sqrt(rng.chisquare(3, (3000, 1)) / 3) + 4 * np.eye(3, 2)[y]
    model = LDA(bayesda.InverseWishart(), likelihood=bayesda.StudentT()).fit(X, y)
    ellipse = plots.canonical(model, X, y, ax=ax).lines[1].get_path()
    assert ellipse.contains_points(model.transform(X[y == 1])).mean() == pytest.approx(0.89, abs=0.03)


def test_plots_follow_ordered_classes():
    X, class_indices = make_unbalanced_dataset()
    stages = ["none", "advanced", "mild"]
    y = pd.Categorical.from_codes(class_indices, stages, ordered=True)
    model = LDA(bayesda.Jeffreys()).fit(X, y)
    canonical_ax = plots.canonical(model, X, y)
    for ax, points in ((canonical_ax, model.transform(X)), (plots.regions(model, X, y), X[:, :2])):
        assert [text.get_text() for text in ax.get_legend().get_texts()][:3] == stages
        assert_allclose(ax.collections[-2].get_offsets(), points[y == "none"])  # the second largest class
        assert to_hex(ax.collections[-2].get_facecolor()[0]).upper() == COLORS[0]
    ellipse = canonical_ax.lines[0].get_xydata()[:-1]
    assert_allclose(ellipse.mean(axis=0), model.transform(X)[y == "none"].mean(axis=0), atol=1e-6)
    assert [text.get_text() for text in plots.shares(model.class_shares(X)).get_yticklabels()] == stages
    plt.close("all")


@pytest.mark.parametrize("layout", [None, "constrained"])
def test_legends_cover_no_axes(layout):
    X, y = make_unbalanced_dataset()
    model = LDA(bayesda.Jeffreys()).fit(X, y)
    report = bayesda.evaluate(model, X, y, pos_label=[1, 2])
    figure, axes = plt.subplots(2, 3, figsize=(14, 8), layout=layout)
    calls = [(plots.regions, model, X, y), (plots.canonical, model, X, y), (plots.canonical, model, X[:3])]
    calls += [(plots.roc, report), (plots.thresholds, report), (plots.calibration, report)]
    for ax, (plot, *arguments) in zip(axes.flat, calls, strict=True):
        plot(*arguments, ax=ax)
    figure.draw_without_rendering()
    for ax in axes.flat:
        box = ax.get_legend().get_window_extent()
        assert box.count_overlaps([other.get_window_extent() for other in axes.flat]) == 0
        assert box.x1 <= figure.bbox.x1
    plt.close(figure)


def test_canonical_wide_grouped_data_is_held_out():
    X, y, subject = datasets.make_replicated_dataset(subjects=30, p=300)
    model = datasets.RDA().fit(X[:-4], y[:-4], groups=subject[:-4])
    labels = np.where(subject == 29, np.nan, y)
    assert "held out" in plots.canonical(model, X, labels, groups=subject).get_xlabel()
    with pytest.raises(ValueError, match="groups="):
        plots.canonical(model, X, labels)


def test_coefficients_draws_curve_only_for_ordered_features():
    X, y = datasets.make_wide_dataset((20, 20), 300, separation=1)
    assert len(plots.coefficients(datasets.RDA().fit(X, y)).get_yticks()) == 20
    smooth_model = datasets.LDA().fit(X.cumsum(axis=1), y)
    assert len(plots.coefficients(smooth_model, 1, 0).lines[-1].get_xdata()) == 300
    named_model = datasets.LDA().fit(pd.DataFrame(X, columns=4000 - 2.5 * np.arange(300)), y)
    assert plots.coefficients(named_model, 1, 0).get_xlim() == (4000, 3252.5)


def test_result_charts_match_result_values():
    X, y = datasets.make_mixed_table()
    model = datasets.LDA(bayesda.InverseWishart()).fit(X, y)
    proportions = model.class_shares(X)
    np.testing.assert_allclose(plots.shares(proportions).lines[0].get_xdata(), sorted(proportions["estimate"])[::-1])
    contributions = model.explain(X[:1], "oak", "elm").iloc[0]
    bars = [bar.get_width() for bar in plots.explanation(model, X[:1], "oak", "elm", most=2).patches]
    np.testing.assert_allclose(
        [sum(bars[:-1]), bars[-1], bars[-2]], [contributions.sum(), contributions.sum(), contributions["prior"]]
    )
    with pytest.raises(ValueError, match="one row"):
        plots.explanation(model, X, "oak", "elm")
    report = bayesda.evaluate(model, X, y)
    points = plots.calibration(report).collections[-1].get_offsets()
    np.testing.assert_allclose(points, report.calibration[["stated", "observed"]])
    result = bayesda.select_features(model, X, y, max_features=2)
    np.testing.assert_allclose(plots.selection(result).lines[0].get_xdata(), result.path["log_loss"])


def test_coefficients_shows_requested_component():
    y = np.arange(120) % 3
    X = np.random.default_rng(0).normal(size=(120, 3)) + np.array([[0, 0, 0], [8, 0, 0], [4, 3, 0]])[y]
    model = datasets.CLOSED_FORM["wishart-lda"]().fit(X, y)
    expected = model.canonical_variates()["standardized"].sel(component=2, statistic="estimate")
    assert sorted(plots.coefficients(model, component=2).lines[-1].get_xdata()) == pytest.approx(
        sorted(expected.values)
    )
    with pytest.raises(ValueError, match="component must be an integer from 1 to 2; got 3"):
        plots.coefficients(model, component=3)
    with pytest.raises(ValueError, match="cannot be combined with a and b"):
        plots.coefficients(model, 1, 0, component=2)
    X[:, 1] -= 3 * (y == 2)
    assert "along variate 2" in plots.coefficients(model.fit(X, y), component=2).texts[0].get_text()

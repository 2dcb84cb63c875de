"""Declared categorical dtypes, and text that is not categorical."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import bayesda
from bayesda import DataWarning, InverseWishart
from tests.datasets import LDA

ROW_COUNT = 120
NOISE = np.random.default_rng(0).normal(size=ROW_COUNT)
Y = np.arange(ROW_COUNT) % 2
CONVERTERS = {
    "pandas": lambda frame: frame,
    "polars categorical": lambda frame: pl.from_pandas(frame),
    "polars enum": lambda frame: pl.from_pandas(frame).cast({"site": pl.Enum(frame["site"].cat.categories)}),
    "arrow": pa.Table.from_pandas,
    "pandas arrow dtype": lambda frame: pa.Table.from_pandas(frame).to_pandas(types_mapper=pd.ArrowDtype),
}


def make_frame(entries, dtype=None):
    return pd.DataFrame({"x": NOISE, "site": pd.Series(np.resize(np.array(entries, object), ROW_COUNT), dtype=dtype)})


def fit_model(X, y=Y):
    return LDA(InverseWishart()).fit(X, y)


@pytest.mark.parametrize("container", CONVERTERS)
@pytest.mark.parametrize("levels", [["1", "2", "3"], ["ft", "m2", "m²"], ["AA", "Aa", "aa"], ["1 mg", "2 mg", "5 mg"]])
def test_declared_levels_are_preserved_in_every_container(container, levels):
    frame = make_frame([*levels, None, levels[1]], "category")
    y = frame["site"] == levels[1]
    X = CONVERTERS[container](frame)
    model = fit_model(X, y.to_numpy())
    assert model.coded_features_ == ["x", *(f"site[{level}]" for level in levels)]
    assert_allclose(model.predict_proba(X), fit_model(frame, y).predict_proba(frame))
    assert (model.predict(X) == y)[frame["site"].notna()].all()


@pytest.mark.parametrize("container", ["arrow", "pandas arrow dtype"])
def test_integer_arrow_dictionary_is_categorical(container):
    X = CONVERTERS[container](make_frame([10, 2, 3], "category"))
    assert fit_model(X).coded_features_ == ["x", "site[2]", "site[3]", "site[10]"]


@pytest.mark.parametrize("container", ["pandas", "polars enum"])
def test_declared_level_without_training_rows_is_unseen(container):
    dtype = pd.CategoricalDtype(["ft", "m2", "m²", "yd"])
    model = fit_model(make_frame(["ft", "m2", "yd"], dtype))
    with pytest.warns(DataWarning, match="'m²', which did not occur in the training data"):
        actual = model.predict_proba(CONVERTERS[container](make_frame(["m²"], dtype)))
    assert_allclose(actual, model.predict_proba(make_frame([None])))


def test_text_levels_match_other_spellings_in_a_categorical_column():
    model = fit_model(make_frame(["red", "blue", "green"]))
    actual = model.predict_proba(make_frame(["red", "Red "], "category"))
    assert_allclose(actual, model.predict_proba(make_frame(["red"])))


def test_declared_levels_with_equal_text_raise():
    with pytest.raises(ValueError, match="'site' has levels that differ only in type"):
        fit_model(make_frame([1, "1", "2"], "category"))


def test_select_features_merges_spellings_of_text_levels():
    clean_frame = make_frame(["red", "blue", "red", "green"])
    padded_frame = clean_frame.assign(
        site=clean_frame["site"] + np.array([" " * (index // 4) for index in range(ROW_COUNT)])
    )
    actual, expected = (bayesda.select_features(LDA(InverseWishart()), X, Y).path for X in (padded_frame, clean_frame))
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize("value_count", [3, 30])
@pytest.mark.parametrize(
    "template",
    [
        "{}.1 mm",
        "{}kg",
        "{} years",
        "{}.5 furlongs",
        "{} cells/µL",
        "{} µg",
        "{}%",
        "{} 000",
        "{}\xa0000",
        "{}'500",
        "${}",
        "EUR {}",
        "{} °C",
        "{} m²",
        "({})",
    ],
)
def test_formatted_numbers_raise_with_column_and_entry(template, value_count):
    with pytest.raises(ValueError, match=r"'site' looks numeric.*1.*plain number.*categorical dtype"):
        fit_model(make_frame([template.format(value + 1) for value in range(value_count)]))


def test_unicode_minus_sign_is_read():
    text = [f"{value:.3f}" for value in NOISE[::-1]]
    model = fit_model(make_frame([entry.replace("-", "\N{MINUS SIGN}") for entry in text]))
    assert_allclose(model.means_, fit_model(make_frame(NOISE[::-1].round(3), float)).means_)


@pytest.mark.parametrize(
    "entries",
    [
        ["<0.112", "<0.113", "<0.2", "0.5"],
        ["<0.1", "<0.2"],
        ["≤ 5", "≤ 6", "≤ 7"],
        ["<0.01", "n.d.", "<LOD", "0.3"],
        ["1.5", "2.5", "3.5", ">1000"],
        ["1.5", "2.5", "3.5", "4.5", "n/a", "<1"],
        ["1.5", "2.5", "3.5", "ND (<0.1)"],
        ["<5 mg/L", "6 mg/L", "7 mg/L"],
    ],
)
def test_censored_entries_raise_without_advice_to_blank(entries):
    numeric_model = fit_model(make_frame(NOISE[::-1], float))
    for call in (fit_model, numeric_model.predict):
        with pytest.raises(ValueError, match=r"'site'.*[<>≤]") as error:
            call(make_frame(entries))
        assert "blank" not in str(error.value)


@pytest.mark.parametrize(
    "date_format",
    ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y", "%Y-%m", "%Y Q1", "%b-%y", "%H:%M"],
)
def test_dates_as_text_raise(date_format):
    dates = pd.date_range("2020-01-01", periods=12, freq="9001h").strftime(date_format)
    with pytest.raises(ValueError, match="'site' contains dates or times as text"):
        fit_model(make_frame(dates))


@pytest.mark.parametrize(
    "levels",
    [
        ["1st", "2nd", "3rd", "4th", "5th", "6th", "7th"],
        ["<18", "18-24", "25-34", "35-44", ">44"],
        ["1 low", "2 medium", "3 high"],
        ["1 north", "2 north", "3 north"],
        ["1a", "2a", "3a", "1b", "2b", "3b"],
        ["T1", "T2", "T3"],
        ["site 1", "site 2", "site 3"],
        ["march", "may", "june"],
        ["4", "f", "r"],
    ],
)
def test_text_levels_with_digits_are_categorical(levels):
    assert len(fit_model(make_frame(levels)).coded_features_) == 1 + len(levels)


def test_formatted_numbers_in_small_chunks_raise():
    model = LDA(InverseWishart())
    for entries in (["1 kg", "2 kg"], ["3 kg", "4 kg"]):
        model.partial_fit(make_frame(entries), Y)
    with pytest.raises(ValueError, match="'site' looks numeric"):
        model.predict(make_frame(["1 kg"]))


@pytest.mark.parametrize("dtype", [None, "category"])
def test_loaded_model_validates_spellings_of_text_levels(dtype, tmp_path):
    fit_model(make_frame(["red", "blue", "green"])).save(tmp_path / "model.nc")
    with pytest.raises(ValueError, match="spells one level in two ways"):
        bayesda.load(tmp_path / "model.nc").partial_fit(make_frame(["Red", "blue", "green"], dtype), Y)

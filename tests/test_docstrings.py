"""Every public name has a complete numpydoc docstring, with an example that passes as a doctest."""

import doctest
import inspect
import re

import matplotlib.pyplot as plt
import pytest

import bayesda


def collect_public_objects():
    """Return the public classes, functions and methods by name, listing inherited ones once, except scikit-learn's."""
    objects = {}
    for module in (bayesda, bayesda.plots, bayesda.theory):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                objects[value.__qualname__] = value
    for public_class in (
        bayesda.BayesianLDA,
        bayesda.BayesianRDA,
        bayesda.PyMCClassifier,
        bayesda.Evaluation,
        bayesda.Summary,
        bayesda.LeaveOneOut,
    ):
        for name, value in inspect.getmembers(public_class, inspect.isfunction):
            if not name.startswith("_") and value.__module__.startswith("bayesda"):
                objects[value.__qualname__] = value
    statistics = bayesda.ClassStatistics
    return objects | {method.__qualname__: method for method in (statistics.from_data, statistics.from_summary)}


OBJECTS = collect_public_objects()


def get_section(docstring, title):
    match = re.search(rf"^{title}\n-+\n(.*?)(?=^\w+\n-+\n|\Z)", docstring, re.S | re.M)
    return match[1] if match else ""


def get_documented_names(docstring, title):
    entry_headers = re.findall(r"^\**(\w[\w, ]*?)(?: :.*)?$", get_section(docstring, title), re.M)
    return {name for head in entry_headers for name in head.split(", ")}


@pytest.mark.parametrize("name", OBJECTS)
def test_docstring_example_passes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(
        get_section(inspect.getdoc(OBJECTS[name]), "Examples"), {}, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    plt.close("all")
    assert attempted > failed == 0


@pytest.mark.parametrize("name", OBJECTS)
def test_docstring_sections_are_complete(name):
    value = OBJECTS[name]
    docstring = inspect.getdoc(value)
    is_user_constructed = name not in ("Evaluation", "Summary", "LeaveOneOut", "Selection", "ClassStatistics")
    if inspect.isclass(value) and issubclass(value, Warning):
        return
    if is_user_constructed:
        assert get_documented_names(docstring, "Parameters") == set(inspect.signature(value).parameters) - {"self"}
    if not inspect.isclass(value):
        assert bool(get_section(docstring, "Returns")) == (inspect.signature(value).return_annotation != "None")
    elif name.startswith(("Bayesian", "PyMC")):
        fitted_attributes = {attribute for attribute in dir(value) if re.fullmatch(r"[a-z]\w*_", attribute)}
        assert get_documented_names(docstring, "Attributes") == fitted_attributes
    else:
        assert get_section(docstring, "Attributes") or name == "Jeffreys"

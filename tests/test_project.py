"""The README's example runs, the API page is complete, and imports follow the layer order."""

import ast
import re
from graphlib import TopologicalSorter
from io import StringIO
from pathlib import Path

import pandas as pd

import bayesda

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text("utf-8")
LAYERS = [
    *("utils", "theory", "plan", "kernels", "tables", "statistics", "resampling", "dataset", "validation", "latent"),
    *("distributions", "samplers", "empirical_bayes", "priors", "posterior", "predictive", "ensemble", "inference"),
    *("custom_model", "scoring", "evaluation", "reports", "storage", "estimators", "functions", "plots", "__main__"),
]
LAZY_PACKAGES = ("scoring", "evaluation", "reports")
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in ROOT.glob("bayesda/**/*.py")
    if path.name != "__init__.py"
}


def test_readme_example_prints_its_stated_output(capsys):
    """Numbers may differ by their Monte Carlo error. `make docs` runs the examples of the manual."""
    code, expected = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", README, re.S).groups()
    exec(compile(code, "README.md", "exec"), {})
    actual, expected = (pd.read_csv(StringIO(text), sep=r"\s+") for text in (capsys.readouterr().out, expected))
    pd.testing.assert_frame_equal(actual, expected, atol=0.03)


def test_readme_link_targets_exist():
    targets = re.findall(r"\]\(([^)#:]+)[)#]", README)
    assert targets
    assert [target for target in targets if not (ROOT / target).exists()] == []


def test_api_page_lists_every_public_name():
    public_names = {name for name in bayesda.__all__ if name not in ("plots", "theory")}
    public_names |= {f"{module}.{name}" for module in ("plots", "theory") for name in getattr(bayesda, module).__all__}
    assert set(re.findall(r"^   (\w[\w.]*)$", (ROOT / "docs/api.md").read_text("utf-8"), re.M)) == public_names


def find_imported_modules(module):
    """Return the package's modules that `module` imports anywhere, or accesses through a lazy package."""
    names = set()
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in LAZY_PACKAGES:
            names.add(f"bayesda.{node.value.id}.{node.attr}")
    return names & set(MODULES)


def test_imports_follow_layers_without_cycles():
    graph = {module: find_imported_modules(module) for module in MODULES}
    for module, dependencies in graph.items():
        layer_index = LAYERS.index(module.split(".")[1])
        assert [
            dependency for dependency in dependencies if LAYERS.index(dependency.split(".")[1]) > layer_index
        ] == [], module
    TopologicalSorter(graph).prepare()


def test_upper_layers_use_no_concrete_posterior_or_space():
    implementation_names = {"ConjugatePosterior", "SampledPosterior", "AveragedPosterior", "CustomModelPosterior"}
    implementation_names |= {"ConjugatePredictive", "GaussianPredictive", "StudentTPredictive", "EnsemblePredictive"}
    implementation_names |= {"DenseSpace", "ProjectedSpace", "n_null_dims", "basis", "factors"}
    for module, tree in MODULES.items():
        if module.split(".")[1] in (*LAZY_PACKAGES, "estimators", "functions", "plots"):
            names = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
            names |= {node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
            assert not names & implementation_names, module

"""System-level behavior: threads, a read-only install, the kernel cache, Ctrl-C, and declared dependencies."""

import _thread
import ast
import os
import re
import shutil
import subprocess
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import packages_distributions
from pathlib import Path

import nutpie
import pytest
from threadpoolctl import threadpool_info

import bayesda
from bayesda import InverseWishart
from tests.datasets import LDA, RDA, make_unbalanced_dataset

PACKAGE = Path(bayesda.__file__).parent


def run_python(code, working_directory, **environment):
    process = subprocess.run(
        [sys.executable, "-c", code],
        cwd=working_directory,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def fit_in_threads():
    expected = threadpool_info()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda seed: RDA().fit(*make_unbalanced_dataset(seed=seed)), range(24)))
    assert threadpool_info() == expected


def test_fit_in_threads_restores_blas_thread_count():
    code = "from tests.test_system import fit_in_threads; fit_in_threads()"
    run_python(code, Path(__file__).parent.parent, OPENBLAS_NUM_THREADS="2")


@pytest.mark.slow
def test_read_only_install_compiles_in_memory(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "bayesda", ignore=shutil.ignore_patterns("__pycache__"))
    # Root ignores permissions, so regular files block the creation of the cache directories.
    for cache_path in [*(path.parent / "__pycache__" for path in tmp_path.rglob("__init__.py")), tmp_path / "home"]:
        cache_path.touch()
    home = str(tmp_path / "home")
    code = "import bayesda; bayesda.BayesianLDA().fit([[0], [1], [5], [7]], [0, 0, 1, 1]); print(bayesda.__file__)"
    assert str(tmp_path) in run_python(code, tmp_path, HOME=home, XDG_CACHE_HOME=home, NUMBA_CACHE_DIR="")


def iterate_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_kernel_helper_edit_invalidates_cache(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "bayesda", ignore=shutil.ignore_patterns("__pycache__"))
    code = """
import numpy as np
from bayesda.kernels.importance_sampling import compute_importance_exponents as compute
row, one, cube = np.zeros((1, 1)), np.ones(1), np.zeros((1, 1, 1))
print(compute(row, row, row + 1, one, cube, cube, cube, row + 1, row, one, np.zeros((3, 1)), 1.0).item())
"""
    assert float(run_python(code, tmp_path, NUMBA_CACHE_DIR="")) == 0
    assert list(tmp_path.rglob("*.nbc"))
    helper_path = tmp_path / "bayesda" / "kernels" / "hmc.py"
    helper_path.write_text(helper_path.read_text().replace("* deviation**2", "* deviation**2 - 7"))
    assert float(run_python(code, tmp_path, NUMBA_CACHE_DIR="")) == 7


def test_every_imported_library_is_declared():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text("utf-8"))["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["dask"]
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    imported = {module.split(".")[0] for path in PACKAGE.rglob("*.py") for module in iterate_imported_modules(path)}
    distributions = packages_distributions()
    for module in imported - sys.stdlib_module_names - {"bayesda"}:
        assert {name.lower().replace("_", "-") for name in distributions[module]} & declared, module


@pytest.mark.slow
@pytest.mark.usefixtures("ctrl_c")
def test_nuts_interrupt_preserves_previous_fit(monkeypatch):
    X, y = make_unbalanced_dataset((6, 9), 3)
    model = LDA(InverseWishart()).fit(X, y)
    expected, original_sample = model.predict_proba(X), nutpie.sample

    def sample_and_interrupt(*args, **kwargs):
        threading.Timer(0.5, _thread.interrupt_main).start()
        return original_sample(*args, **kwargs)

    monkeypatch.setattr(nutpie, "sample", sample_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(sampler="nuts", draws=500_000).fit(X, y)
    assert (model.predict_proba(X) == expected).all()

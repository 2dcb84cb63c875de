# Needs only make and Python 3.14 or newer. Choose another with: make PYTHON=python3.14 test
PYTHON ?= python3
BIN := .venv/bin

PYTEST := OMP_NUM_THREADS=2 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

.PHONY: demo test slow-test lint notebooks docs

demo: .venv/demo-ready
	$(BIN)/python -m bayesda

test: .venv/dev-ready
	$(PYTEST) -m "not slow"

slow-test: .venv/dev-ready
	$(PYTEST) -m slow

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Executes every notebook. With SAVE=1 it also rewrites their outputs.
notebooks: .venv/dev-ready
	BAYESDA_PROGRESS=0 $(BIN)/jupyter execute $(if $(SAVE),--inplace) notebooks/*.ipynb

# Builds the manual in docs/_build/html, and runs the examples of every page that has changed.
docs: .venv/dev-ready
	BAYESDA_PROGRESS=0 $(BIN)/sphinx-build --quiet --fail-on-warning docs docs/_build/html

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "bayesda needs Python 3.14 or newer: make PYTHON=python3.14")'
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/dev-ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/demo-ready

PYTHON ?= python3
BIN := .venv/bin
# Without bytecode, each process that a test starts would compile JAX's sources again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo benchmark test test-slow lint

demo: .venv/installed
	$(BIN)/jaxdef demo

benchmark: .venv/installed
	$(BIN)/python -m experiments.benchmarks.accelerator

test: .venv/installed-dev
	$(PYTEST) -m 'not slow'

test-slow: .venv/installed-dev
	$(PYTEST) -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[test,lint]'
	touch $@ .venv/installed

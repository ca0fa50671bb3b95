PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Without bytecode, each process that a test starts would compile JAX's sources again.
# With a worker on each core, PyTorch's threads would spin while they wait for one another.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 \
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
QUICK := -m 'not slow and not hub and not paper'
# The tests that depend most on JAX's version: of code that reads or rewrites its programs, stores
# its arrays, or is called back by it.
JAX_DEPENDENT := core compiler models search/test_run.py search/test_perturb.py \
	attacks/test_adaptive.py attacks/test_bpda.py storage/test_behaviour.py \
	storage/test_checkpoint.py adapters/test_host_calls.py adapters/test_black_box.py \
	adapters/test_flax.py adapters/test_input_forms.py adapters/test_pytorch.py \
	detectors/test_layers.py test_compatibility.py

.PHONY: demo benchmark test test-slow test-hub test-paper test-jax lint

demo: $(VENV)/installed
	$(BIN)/jaxdef demo

# It takes the first Python that has what it needs. Failing that, a new environment sees all of
# $(PYTHON)'s packages, such as a JAX for the GPU, and gets only those that are missing.
BENCHMARK_VENV := $(VENV)/benchmark
benchmark:
	@for python in $(PYTHON) $(BENCHMARK_VENV)/bin/python $(BIN)/python; do \
		$$python -c 'import flax, llvmlite, tyro, jaxdef.testing' 2>/dev/null && \
			exec $$python -m experiments.benchmarks.accelerator $(ARGS); \
	done; \
	set -e; python=$(BENCHMARK_VENV)/bin/python; \
	$(PYTHON) -m venv $(BENCHMARK_VENV); \
	$(PYTHON) -c 'import sys; print(*(x for x in sys.path if x.endswith("-packages")), sep="\n")' \
		> "$$($$python -c 'import site; print(site.getsitepackages()[0])')/outer.pth"; \
	$$python -m pip install --quiet --no-compile --retries 1 --editable .; \
	exec $$python -m experiments.benchmarks.accelerator $(ARGS)

test: $(VENV)/installed-dev
	$(PYTEST) $(QUICK)

test-slow: $(VENV)/installed-dev
	$(PYTEST) -m slow

test-hub: $(VENV)/installed-dev
	$(PYTEST) -n 0 -m hub tests/adapters

test-paper: $(VENV)/installed-dev
	$(PYTEST) -n 0 -s -m paper

# For another version of JAX, as in `make test-jax VENV=OTHER`.
test-jax: $(VENV)/installed-dev
	$(PYTEST) $(QUICK) $(addprefix tests/,$(JAX_DEPENDENT))

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/import_cycles.py
	$(BIN)/python .ci/public_only.py experiments

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[test,lint]'
	touch $@ $(VENV)/installed

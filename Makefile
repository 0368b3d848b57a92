# Each target sets up what it needs, in a virtual environment inside the clone.
PYTHON ?= python3
VENV ?= .venv
BIN = $(abspath $(VENV))/bin

.PHONY: demo test test-bridge test-notebooks test-packaging search lint benchmark accelerator

demo: $(VENV)/has-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-bridge: $(VENV)/has-demo
	TFF_XLA_PYTHON=$(BIN)/python $(MAKE) -C bridge test

test-notebooks: $(VENV)/has-test $(VENV)/has-notebooks
	$(BIN)/python -m pytest tests/notebooks $(ARGS)

test-packaging: $(VENV)/has-test
	$(BIN)/python -m pytest tests/packaging $(ARGS)

search: $(VENV)/has-test
	$(BIN)/python -m tests.search $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(VENV)/has-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, so that it needs no network.
accelerator:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.accelerator $(ARGS)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

# Each target sets up what it needs, in a virtual environment inside the clone.
PYTHON ?= python3
VENV ?= .venv
BIN = $(abspath $(VENV))/bin
PYTEST = $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
TORCH_VENV = .venv-from-torch

.PHONY: demo test test-slow test-bridge test-torch test-notebooks test-colab test-packaging notebooks docs search lint ops-table benchmark accelerator

demo: $(VENV)/has-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/has-test
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(VENV)/has-test
	$(PYTEST) -m slow $(ARGS)

test-bridge: $(VENV)/has-demo
	TFF_XLA_PYTHON=$(BIN)/python $(MAKE) -C bridge test

# With pytest's capture of logs, PyTorch would write a record of each export.
test-torch: $(TORCH_VENV)/has-test-torch
	$(TORCH_VENV)/bin/python -m pytest -n 2 --dist worksteal -p no:logging tests/frontends/torch tests/torch \
	  'tests/test_docstrings.py::test_the_example_runs[tff_xla.learning.from_torch]' $(ARGS)

test-notebooks: $(VENV)/has-test $(VENV)/has-notebooks
	$(BIN)/python -m pytest tests/notebooks/test_notebooks.py $(ARGS)

# It needs a Python 3.13, which `COLAB_PYTHON` names unless it is `python3.13`.
test-colab: $(VENV)/has-test $(VENV)/has-notebooks
	$(BIN)/python -m pytest tests/notebooks/test_colab.py -m 'not slow' $(ARGS)

notebooks: $(TORCH_VENV)/has-test-torch
	$(TORCH_VENV)/bin/python notebooks/renew.py $(ARGS)

docs: $(VENV)/has-docs
	$(BIN)/zensical build --strict --clean

test-packaging: $(VENV)/has-test
	$(BIN)/python -m pytest tests/packaging $(ARGS)

search: $(VENV)/has-test
	$(BIN)/python -m tests.search $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	cd bridge && $(BIN)/mypy
	$(BIN)/lint-imports --no-cache

ops-table: $(VENV)/has-test $(TORCH_VENV)/has-test-torch
	$(BIN)/python -m tff_xla._src.frontends.tensorflow.listing docs/ops.md
	$(TORCH_VENV)/bin/python -m tff_xla._src.frontends.torch.listing docs/pytorch-ops.md

benchmark: $(VENV)/has-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, so that it needs no network.
accelerator:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.accelerator $(ARGS)

# uv installs TensorFlow and the rest in a fraction of pip's time.
$(VENV)/bin/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/has-%: pyproject.toml setup.py $(wildcard tff_xla/_src/passes/kernels/csrc/*) | $(VENV)/bin/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(VENV) --editable '.[$*]'
	touch $@

# PyTorch comes first and from pip, so that pip's own settings can choose a CPU build.
$(TORCH_VENV)/has-test-torch: pyproject.toml setup.py $(wildcard tff_xla/_src/passes/kernels/csrc/*) | $(VENV)/bin/uv
	$(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_VENV)/bin/python -m pip install --quiet torch==2.13.0
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(TORCH_VENV) --editable '.[test-torch]'
	touch $@

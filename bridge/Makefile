# `make test` builds an environment with TFF 0.87 and runs the bridge's tests in it.
# TFF 0.87 needs Python 3.9 to 3.11, and the worker 3.11 or later.
PYTHON ?= python3
TFF_PYTHON ?= 3.11
TFF = .venv-tff
WORKER = .venv-worker
UV = .venv-uv/bin/uv

ifeq ($(TFF_XLA_PYTHON),)
override TFF_XLA_PYTHON := $(CURDIR)/$(WORKER)/bin/python
NEEDS_WORKER = $(WORKER)/ready
endif
export TFF_XLA_PYTHON

.PHONY: test benchmark programs

test: $(TFF)/ready $(NEEDS_WORKER)
	$(TFF)/bin/python -m pytest $(ARGS)

benchmark: $(TFF)/ready $(NEEDS_WORKER)
	cd .. && bridge/$(TFF)/bin/python -m benchmarks --systems tff bridge --no-chart \
		--python jax=$(TFF_XLA_PYTHON) --workloads logreg mlp mlp-sql $(ARGS)

programs: $(TFF)/ready $(NEEDS_WORKER)
	cd .. && bridge/$(TFF)/bin/python -m benchmarks.tff_programs $(ARGS)

# pip cannot override the jaxlib that TFF pins, which PyPI no longer has.
$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv

$(TFF)/ready: overrides.txt pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(TFF_PYTHON) $(TFF)
	$(UV) pip install --quiet --compile-bytecode --python $(TFF) --overrides overrides.txt \
		tensorflow-federated==0.87.0 'setuptools<80' 'psutil>=6' pytest --editable .
	touch $@

$(WORKER)/ready: ../pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(WORKER)
	$(UV) pip install --quiet --python $(WORKER) --editable ..
	touch $@

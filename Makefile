# Each target makes the virtual environment that it needs. Delete it to start afresh.
PYTHON ?= python3
VENV ?= .venv
# Set JAX=0.11.2, with its own VENV, to use that release and not the newest supported one.
JAX ?=
# Arguments for the demo, pytest or the benchmarks.
ARGS ?=

RUN := $(VENV)/bin/python
# uv is quicker: INSTALL='uv pip install --python $(RUN)'.
INSTALL ?= $(RUN) -m pip install --disable-pip-version-check --no-compile
# The frameworks that the tests use can lag behind a new JAX, so the default has a ceiling.
PIN := $(if $(JAX),jax==$(JAX) jaxlib==$(JAX),'jax<=0.12.2' 'jaxlib<=0.12.2')

.PHONY: demo test test-h100 lint docs tables benchmark
.PRECIOUS: $(VENV)/.extra-%

demo: $(VENV)/.extra-demo
	$(RUN) examples/finetune.py $(ARGS)

test: $(VENV)/.extra-test
	$(RUN) -m pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-h100: $(VENV)/.extra-test $(VENV)/.extra-cuda
	$(RUN) -m pytest -q -n auto --maxprocesses 4 --dist worksteal tests/h100 $(ARGS)

lint: $(VENV)/.extra-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports --no-cache

docs: $(VENV)/.extra-docs
	$(RUN) -m mkdocs build --strict

tables: $(VENV)/.extra-test
	JAX_NUM_CPU_DEVICES=2 $(RUN) -m tests.docs.tables

benchmark: $(VENV)/.extra-benchmarks $(VENV)/.extra-cuda
	$(RUN) benchmarks/specialist.py $(ARGS)

$(RUN):
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxform needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.extra-%: pyproject.toml | $(RUN)
	$(INSTALL) --quiet --editable '.[$*]' $(PIN)
	@touch $@

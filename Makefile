# Every target but gpu sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cuda
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-all test-quick lint docs gpu bench

# Trains into ckpt, or into ckpt-2, ckpt-3, ... where that is taken.
demo: $(VENV)/.core
	@dir=ckpt; n=1; while [ -e $$dir ]; do n=$$((n + 1)); dir=ckpt-$$n; done; $(BIN)/pcgmlm train --output_dir $$dir

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not (extended or hub)" $(ARGS)

test-all: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-quick: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not (slow or distributed or extended or hub)" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Builds the manual into site. A broken link or docstring is an error.
docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

# Installs nothing. It runs in PYTHON if that is given, or else in the virtual environment if there is one.
GPU_PYTHON = $(if $(filter file,$(origin PYTHON)),$(firstword $(wildcard $(BIN)/python) $(PYTHON)),$(PYTHON))
gpu:
	$(GPU_PYTHON) -m benchmarks.gpu --device $(DEVICE) $(if $(WHEELS),--wheels $(WHEELS)) $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.core
	$(PIP) --editable ".[dev]"
	@touch $@

# Every target sets up what it needs in a virtual environment of its own.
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

gpu: $(VENV)/.core
	$(BIN)/python -m benchmarks.gpu --device $(DEVICE)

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

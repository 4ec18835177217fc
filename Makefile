PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# With a GPU the demo runs on it and races cuDNN, which takes PyTorch. Without one it needs no extra.
DEMO_EXTRAS := $(shell nvidia-smi -L >/dev/null 2>&1 && echo '[torch]')

.PHONY: demo test lint

demo: $(VENV)/demo-installed
	$(BIN)/tilewright demo

# Many tests start a process, which would otherwise compile the package's Python anew.
test: $(VENV)/dev-installed
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.$(DEMO_EXTRAS)'
	touch $@

# The tests import a small part of these packages, and compile just that.
$(VENV)/dev-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[dev,cu13]' torch==2.13.0
	touch $@

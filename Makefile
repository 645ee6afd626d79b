PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
# Pinned for development only: the package itself declares a range.
TORCH ?= torch==2.13.0

.PHONY: quickstart test lint format

quickstart: $(VENV)/.package
	$(BIN)/python examples/quickstart.py

test: lint
	$(BIN)/pytest -n 2 --dist worksteal -q --durations=10

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(VENV)/.package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile $(TORCH)
	$(BIN)/pip install -q --no-compile -e .
	touch $@

$(VENV)/.dev: $(VENV)/.package $(PLUGINS:%=%/pyproject.toml)
	$(BIN)/pip install -q --no-compile -e ".[dev]" $(PLUGINS:%=-e %)
	touch $@

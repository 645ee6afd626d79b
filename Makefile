VENV ?= .venv
ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := $(VENV)/Scripts
else
PYTHON ?= python3
BIN := $(VENV)/bin
endif
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
# Pinned for development only: the package itself declares a range.
TORCH ?= torch==2.13.0
DEVICE ?= cuda

# Bytecode is written as modules are first imported: that is quicker than compiling all at install, or at each import.
unexport PYTHONDONTWRITEBYTECODE
# Importing onnxruntime otherwise starts its telemetry.
export ORT_DISABLE_TELEMETRY = 1

.PHONY: quickstart test pytest gpu lint format docs wheels

quickstart: $(VENV)/.package
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.dev
	"$(MAKE)" -j lint docs pytest
	"$(MAKE)" gpu

pytest: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal -q --durations=10

# The other tests see no GPU. These skip where there is none; DEVICE=cpu tries them all the same.
gpu: $(VENV)/.dev
	$(BIN)/pytest -q tests/gpu --device $(DEVICE)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

wheels: | $(VENV)/pyvenv.cfg
	$(BIN)/pip wheel -q --no-deps --wheel-dir dist . ./runtime

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q --no-compile $(TORCH)
	$(BIN)/pip install -q --no-compile -e .
	touch $@

$(VENV)/.dev: $(VENV)/.package $(PLUGINS:%=%/pyproject.toml)
	$(BIN)/pip install -q --no-compile -e ".[dev]" $(PLUGINS:%=-e %)
	touch $@

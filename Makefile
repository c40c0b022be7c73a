PYTHON ?= python3
VENV ?= .venv
PINS ?=
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 16 --dist loadgroup

.PHONY: accuracy test lint compat

accuracy: $(VENV)/installed
	$(PYTEST) -m accuracy

test: lint
	$(PYTEST)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Emulation, the audit and the kernels on the oldest and the newest supported torch and Triton.
compat:
	$(MAKE) compat-one VENV=.venv-oldest PINS="torch==2.11.* triton==3.6.*"
	$(MAKE) compat-one VENV=.venv-newest PINS="torch==2.16.* triton==3.9.*"

.PHONY: compat-one
compat-one: $(VENV)/installed
	$(PYTEST) --fk-profile quick properties $(wildcard tests/test_emulation*.py) tests/test_audit.py tests/test_fallbacks.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev,cute]" $(PINS)
	touch $@

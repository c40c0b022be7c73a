PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev,cute,cuda
PINS ?=
DEPENDENCIES := import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'])
FLOORS = $(subst >=,==,$(shell $(PYTHON) -c "$(DEPENDENCIES)"))
BIN := $(VENV)/bin
# The workers fill the cores, so torch's own threads would only wait for each other.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 16 --dist loadgroup

.PHONY: accuracy test quick lint reference compat floors

accuracy: $(VENV)/installed
	$(PYTEST) -m accuracy

# Many tests start a Python of their own, which would compile the package anew where PYTHONDONTWRITEBYTECODE is set.
# Of the checks of our own kernels it takes the first shard. `make accuracy` takes all, at the `ci` profile.
test: lint
	$(BIN)/python -m compileall -q fkverify kernels references
	$(PYTEST) --fk-profile quick properties tests -k "shard0 or not shard"

# The verifier's core, for the loop of editing and testing.
quick: $(VENV)/installed
	$(PYTEST) tests/architecture tests/records tests/numerics tests/checking/test_*.py tests/analysis/explaining

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: $(VENV)/installed
	$(BIN)/python docs/make_reference.py

# Emulation, the audit, the plugin and the kernels on the oldest and the newest supported torch, Triton and xdist.
compat:
	$(MAKE) compat-one VENV=.venv-oldest PINS="torch==2.11.* triton==3.6.* pytest-xdist==3.8.*"
	$(MAKE) compat-one VENV=.venv-newest PINS="torch==2.16.* triton==3.9.*"

# The core and the commands, with every dependency at the oldest release that pyproject.toml allows.
floors:
	$(MAKE) floors-one VENV=.venv-floors EXTRAS=plots PINS="$(FLOORS) pytest-xdist"

.PHONY: compat-one floors-one
floors-one: $(VENV)/installed
	$(PYTEST) tests/records tests/numerics tests/reporting tests/checking/test_*.py tests/end_to_end/test_cli.py

compat-one: $(VENV)/installed
	$(PYTEST) --fk-profile quick properties tests/emulation tests/analysis/auditing tests/running tests/cli

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]" $(PINS)
	touch $@

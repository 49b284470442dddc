PYTHON ?= python3
BIN := .venv/bin

# Container images often set it, and then every process would compile the libraries again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint pytest setup offline

run: setup
	$(BIN)/python recipes/grpo.py sampler=bucketed sampler.seed=42

# Side by side, since mypy uses only one core.
test: setup
	$(MAKE) --jobs 2 lint pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/compiled
	$(BIN)/pytest --numprocesses 2 --dist worksteal

setup: .venv/installed

# What a stock GPU image lacks for `padless selftest`. All of it is pure Python.
offline: setup
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --constraint constraints.txt --target offline \
		hydra-core omegaconf 'antlr4-python3-runtime==4.9.*'

# A current pip installs the dependencies in half the time of Python 3.11's own.
# Python compiles what it imports, which is a quarter of what pip would compile.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

# Or both of pytest's workers would compile the same files at the same time.
.venv/compiled: .venv/installed
	HF_HUB_OFFLINE=1 $(BIN)/python -c 'import tests.recipes.preload'
	touch $@

PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test setup offline

run: setup
	$(BIN)/python recipes/grpo.py sampler=bucketed sampler.seed=42

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal

setup: .venv/installed

# What a stock GPU image lacks for `padless selftest`. All of it is pure Python.
offline: setup
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --constraint constraints.txt --target offline \
		hydra-core omegaconf 'antlr4-python3-runtime==4.9.*'

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

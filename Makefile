PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test setup

run: setup
	$(BIN)/python recipes/grpo.py sampler=bucketed sampler.seed=42

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

PYTHON ?= python3
BIN := .venv/bin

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

pytest: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal

setup: .venv/installed

# What a stock GPU image lacks for `padless selftest`. All of it is pure Python.
offline: setup
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --constraint constraints.txt --target offline \
		hydra-core omegaconf 'antlr4-python3-runtime==4.9.*'

# pip would compile on one core. A few files of torch's are for a later Python, and do not compile.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -qq -j 0 -x /tests/ .venv/lib || true
	touch $@

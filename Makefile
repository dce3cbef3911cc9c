PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 3 --dist loadfile

.PHONY: demo test test-slow check format chaos bench

demo: .venv/.demo
	@$(BIN)/python -m demo

test: .venv/.dev
	$(PYTEST) -m "not slow"

test-slow: .venv/.dev
	$(PYTEST) -n 4 --dist worksteal -m slow  # these mostly wait

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

chaos: .venv/.dev
	$(BIN)/python -m chaos $(ARGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable . aiosmtpd psutil
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@

.venv/.bench: tools/benchmarks/requirements.txt .venv/.dev
	$(BIN)/python -m pip install --quiet --requirement tools/benchmarks/requirements.txt
	@touch $@

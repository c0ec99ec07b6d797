PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-slow test-cuda lint

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/attune demo

# Three workers for two cores, because the tests of daemons often wait.
test: setup
	$(BIN)/python -m compileall -q shared server site_client  # once, instead of in each of the tests' processes
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder

test-slow: setup
	$(BIN)/pytest -m slow

test-cuda: setup
	$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "No CUDA device.")'
	$(BIN)/pytest tests/training/test_cuda.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

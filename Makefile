PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-deep lint crosscheck bench bench-diagnosis clean

demo: .venv/dev
	$(BIN)/python examples/demo.py

test: .venv/dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --ignore tests/crosscheck

test-deep: .venv/dev
	HYPOTHESIS_PROFILE=deep $(BIN)/pytest -q -n auto --ignore tests/crosscheck

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

crosscheck: .venv/peers
	$(BIN)/pytest -q tests/crosscheck

bench: .venv/peers
	$(BIN)/python -m benchmarks

bench-diagnosis: .venv/peers
	$(BIN)/python -m benchmarks.diagnosis

clean:
	rm -rf .venv build dist

.venv/dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

.venv/peers: .venv/dev benchmarks/requirements.txt
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	touch $@

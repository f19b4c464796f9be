PYTHON ?= python3
BIN := .venv/bin
CONDA ?= micromamba
PYTHONS := 3.11 3.12 3.13 3.14 3.15
TESTS ?= -n auto --maxprocesses 4 --ignore tests/crosscheck

.PHONY: demo test test-deep test-versions lint crosscheck bench bench-diagnosis clean

demo: .venv/dev
	$(BIN)/python examples/demo.py

test: .venv/dev
	$(BIN)/pytest -q $(TESTS)

test-deep: .venv/dev
	HYPOTHESIS_PROFILE=deep $(BIN)/pytest -q -n auto --ignore tests/crosscheck

# The oldest packages that pyproject.toml allows, and the newest on each Python. For one: make test-on-3.13
test-versions: $(addprefix test-on-,oldest $(PYTHONS))

test-on-%: .venv-%/ready
	.venv-$*/bin/python -m pytest -q $(TESTS)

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
	$(BIN)/python -m benchmarks.diagnosis.lines

clean:
	rm -rf .venv .venv-* build dist

.venv/dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	touch $@

.PRECIOUS: .venv-%/ready
.venv-%/ready: pyproject.toml
	rm -rf $(@D)
	$(CONDA) create -q -y -p ./$(@D) -c conda-forge python=$(subst oldest,$(firstword $(PYTHONS)),$*) pip
	$(if $(filter oldest,$*),grep -oE '[a-z-]+>=[0-9.]+' $< | sed 's/>=/==/' | grep -v hatchling,true) > $(@D)/pins.txt
	$(@D)/bin/python -m pip install -q --prefer-binary -c $(@D)/pins.txt -e ".[dev]"
	touch $@

.venv/peers: .venv/dev benchmarks/requirements.txt
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	touch $@

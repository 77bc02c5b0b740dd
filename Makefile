PYTHON ?= python3
ENGINE ?= local
BIN := .venv/bin

.PHONY: demo test test-install lint bench

# Starts afresh, so that the chosen engine does all the work.
demo: .venv/has-demo $(if $(filter dask beam,$(ENGINE)),.venv/has-$(ENGINE))
	rm -rf out/demo
	$(BIN)/python pipelines/demo.py --engine $(ENGINE)

test: .venv/has-dev
	$(BIN)/pytest -n auto --maxprocesses 4 -m "not install"

test-install: .venv/has-dev
	$(BIN)/pytest -m install

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-dev
	$(BIN)/python -m benchmarks.pyramid $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "arrayflow needs Python 3.11 or newer; try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[$*]'
	touch $@

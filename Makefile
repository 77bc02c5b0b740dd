PYTHON ?= python3
ENGINE ?= local
BIN := .venv/bin
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))

# Tests start many interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(PATH):$(CURDIR)/.venv/minio/bin

.PHONY: demo test test-long test-exhaustive test-compat test-frameworks test-install test-slurm test-floors test-newest lint bench bench-samples bench-scale chaos minio docs notebooks wheel

# Starts afresh, so that the chosen engine does all the work.
demo: .venv/has-demo $(if $(filter dask beam,$(ENGINE)),.venv/has-$(ENGINE))
	rm -rf out/demo
	$(BIN)/python pipelines/demo.py --engine $(ENGINE)

test: .venv/has-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m "not install and not long and not exhaustive and not frameworks and not compat and not slurm and not smoke"

test-long: .venv/has-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m "long and not exhaustive and not install and not frameworks and not compat"

test-exhaustive: .venv/has-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m exhaustive

# Each file stays on one worker, so that a release writes its scenarios only once.
test-compat: .venv/has-dev
	$(BIN)/pytest -n 2 --dist loadfile -m compat tests/compat

test-frameworks: .venv/has-frameworks
	$(BIN)/pytest -m frameworks

test-install: .venv/has-dev
	$(BIN)/pytest -m install

# It needs root, and the Debian packages that .ci/run names.
test-slurm: .venv/has-dev
	$(BIN)/pytest -m slurm tests/test_slurm.py

# These two make environments of their own, in .venvs.
test-floors test-newest: test-%:
	$(PYTHON) tests/smoke/run.py $* $(ARGS)

chaos: .venv/has-dev $(if $(shell command -v minio),,minio)
	$(BIN)/python -m tests.chaos $(ARGS)

# The S3 server for the tests of races. Without it they skip, or with CI=true fail.
minio: .venv/minio/bin/minio

.venv/minio/bin/minio: | $(BIN)/pip
	@test -n "$(CONDA)" || { echo "MinIO comes from conda-forge; install micromamba, or put minio on PATH"; exit 1; }
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.venv/minio --override-channels --channel conda-forge minio-server

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The API reference and the job files' schema, which come from the code.
docs: .venv/has-dev
	$(BIN)/python docs/generate.py

# Runs the notebooks again, and saves them with their output.
notebooks: .venv/has-dev
	$(BIN)/python -m tests.test_notebooks

wheel: | $(BIN)/pip
	rm -rf dist
	$(BIN)/pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist .

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# With no dependencies, since litdata asks for torchvision, which may replace PyTorch and is not used here.
bench-samples: .venv/has-bench .venv/has-frameworks
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --no-deps litdata lightning-utilities obstore
	$(BIN)/python -m benchmarks.samples $(ARGS)

bench-scale: .venv/has-bench
	$(BIN)/python -m benchmarks.scale $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "arrayflow needs Python 3.11 or newer; try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[$*]'
	touch $@

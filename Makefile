# Every target sets up its environment first, if it is missing or older than pyproject.toml.

PYTHON ?= python3
# What pip installs first. For another build: make TORCH="torch --index-url URL"
TORCH ?= torch==2.13.0

# The tests use only its core. Its dependencies would bring spaCy, and a torchvision for another torch.
FASTAI := fastai "fastprogress<1.1"

BIN := .venv/bin
READY := .venv/.ready

SIMULATOR := .venv-simulated-gpu

KIT := .gpu-kit
KIT_PYTHONS ?= 3.11 3.12 3.13
GPU_RESULTS ?= gpu-results.jsonl

.PHONY: bytecode demo up quick test test-scripts test-service test-oldest test-containers \
	test-gpu test-simulated-gpu gpu-kit test-gpu-here test-gpu-kit tables lint bench install

demo: $(READY)
	PATH="$(CURDIR)/$(BIN):$$PATH" bash examples/demo.sh

# The services of docker-compose.yml. It needs only Docker.
up:
	scripts/up.sh

# An engine writes no bytecode, so each of hundreds would compile the whole package again.
bytecode: $(READY)
	$(BIN)/python -m compileall -q reproducers api worker

# The tests that start no engine or service, and take moments each.
QUICK := tests/search tests/test_parsers.py tests/test_children.py tests/batch/test_{cut,edits}.py \
	tests/guards/test_{doubt,faults,limits,log,table,values}.py tests/engine/test_diagnosis.py \
	tests/files/test_{formats,redaction,save,scripts,secret_patterns}.py tests/logs \
	tests/scan/test_library.py tests/service/test_{settings,store,uploads}.py

quick: $(READY)
	bash -c '$(BIN)/pytest -q -n 2 $(QUICK)'

# The tests that run whole training scripts or compile kernels, and so take seconds each.
SCRIPTS := tests/capture tests/scan tests/safety tests/custom
# Those that need Redis, PostgreSQL, an S3 server or a browser.
SERVICE := tests/service tests/web

test: bytecode
	$(BIN)/pytest -n 2 --dist worksteal $(addprefix --ignore=,$(SCRIPTS) $(SERVICE))

test-scripts: bytecode
	$(BIN)/pytest -n 2 --dist worksteal $(SCRIPTS)

# By file, since the tests of one share their servers.
test-service: bytecode
	$(BIN)/pytest -n 2 --dist loadfile $(SERVICE)

test-gpu: $(READY)
	$(BIN)/pytest -m gpu tests/gpu

test-simulated-gpu: bytecode $(SIMULATOR)/.simulates
	$(SIMULATOR)/bin/pytest -m gpu -n 2 --dist loadgroup tests/gpu

# The core tests, on the oldest Python and PyTorch that badbatch supports.
test-oldest:
	tests/oldest/run.sh

# For a GPU host with no network: make the kit elsewhere, and copy it there with the checkout.
gpu-kit: $(READY)
	PATH="$(CURDIR)/$(BIN):$$PATH" scripts/gpu-kit.sh $(KIT) $(KIT_PYTHONS)

test-gpu-here:
	scripts/test-gpu-here.sh $(PYTHON) $(KIT) $(GPU_RESULTS)

test-gpu-kit: gpu-kit $(SIMULATOR)/.simulates
	scripts/test-gpu-kit.sh $(SIMULATOR)

test-containers: $(READY)
	$(BIN)/pytest -m containers -v --durations 5 tests/containers $(FLAGS)

# The rules in docs/reference/guard.md, and what `explain` knows of the rules.
tables: $(READY)
	PYTHONPATH=tests $(BIN)/python tests/guards/test_table.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: bytecode
	$(BIN)/python -m benchmarks

install: $(READY)

$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check $(TORCH)
	$(BIN)/pip install --quiet --disable-pip-version-check -e ".[dev]"
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps $(FASTAI)
	touch $@

# The simulator replaces the CUDA runtime of this very wheel, so it has an environment of its own.
$(SIMULATOR)/.ready: pyproject.toml
	test -x $(SIMULATOR)/bin/pip || $(PYTHON) -m venv $(SIMULATOR)
	$(SIMULATOR)/bin/pip install --quiet --disable-pip-version-check torch==2.14.1 -e ".[dev]"
	touch $@

$(SIMULATOR)/.simulates: $(SIMULATOR)/.ready $(wildcard tests/simulator/*.*)
	$(SIMULATOR)/bin/python tests/simulator/install.py
	touch $@

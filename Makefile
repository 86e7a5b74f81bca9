PYTHON ?= python3
VENV ?= .venv
# Development uses one release of torch. The package itself declares a range.
TORCH ?= torch==2.13.0
# litgpt asks for older releases of huggingface_hub and jsonargparse than transformers does, and runs with the newer.
LITGPT ?= litgpt==0.5.13
ARGS ?=
# GPU=simulated rehearses test-gpu and gpu-report on a machine without one.
GPU ?= cuda
REF ?= HEAD

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# ARGS may select tests that run on only one of the two devices. On the other, pytest then exits with 5.
OR_NONE_SELECTED := $(if $(ARGS),|| test $$? = 5)

.DEFAULT_GOAL := help
.PHONY: help setup train bench test-unit test test-all suite-cpu suite-simulated test-gpu gpu-report same-losses lint format

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-12s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

setup: $(INSTALLED) ## Make the virtual environment and install everything

train: setup ## Train a small Llama on all GPUs, or on two CPU ranks; ARGS takes Hydra overrides
	$(BIN)/python examples/train.py $(ARGS)

bench: setup ## Compare YaFSDP with DDP, FSDP1 and FSDP2; ARGS=--help lists the options
	$(BIN)/python examples/bench.py $(ARGS)

test-unit: setup ## Run the unit tests, in under a minute; ARGS goes to pytest
	TEST_DEVICE=cpu $(BIN)/python -m pytest tests/unit $(ARGS)

test: ## Run ruff, mypy and tests of every feature, on the CPU and on a simulated GPU, in under ten minutes
	$(MAKE) test-all FAST=--fast

test-all: lint ## The same, with the slow and exhaustive tests
	$(MAKE) --jobs=2 --keep-going --output-sync suite-cpu suite-simulated

# The ranks of one suite often wait for each other, so two suites together take less time than one after the other.
suite-cpu suite-simulated: suite-%:
	TEST_DEVICE=$* $(BIN)/python -m pytest -o cache_dir=.pytest_cache/$* $(FAST) $(ARGS) $(OR_NONE_SELECTED)

test-gpu: setup ## Run the tests on CUDA and NCCL; one GPU is enough
	TEST_DEVICE=$(GPU) $(BIN)/python -m pytest $(ARGS)

gpu-report: setup ## Measure host time, memory and step time on a GPU, then run tests, in ten minutes
	TEST_DEVICE=$(GPU) PYTHONPATH=examples:tests/support $(BIN)/python tests/gpu/gpu_report.py $(ARGS)

same-losses: setup ## Check that seeded runs give the same bits as with the package at the commit REF
	set -e; old=$$(mktemp -d); trap 'rm -r $$old' EXIT; \
	git archive $(REF) lightning_yafsdp | tar -x -C $$old; \
	PYTHONPATH=$$old:examples $(BIN)/python tests/support/loss_digest.py > $$old/expected; \
	PYTHONPATH=.:examples $(BIN)/python tests/support/loss_digest.py | diff $$old/expected -

lint: setup ## Run ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: setup ## Sort imports and format the code
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed. Name one: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check '$(TORCH)'
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps '$(LITGPT)'
	touch $@

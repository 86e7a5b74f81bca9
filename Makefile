PYTHON ?= python3
VENV ?= .venv
# Development uses one release of torch. The package itself declares a range.
TORCH ?= torch==2.13.0
ARGS ?=

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.DEFAULT_GOAL := help
.PHONY: help setup train bench test test-gpu lint format

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-9s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

setup: $(INSTALLED) ## Make the virtual environment and install everything

train: setup ## Train a small Llama on all GPUs, or on two CPU ranks; ARGS takes Hydra overrides
	$(BIN)/python examples/train.py $(ARGS)

bench: setup ## Compare YaFSDP with DDP, FSDP1 and FSDP2; ARGS=--help lists the options
	$(BIN)/python examples/bench.py $(ARGS)

test: lint ## Run ruff, mypy and the tests; ARGS goes to pytest
	$(BIN)/python -m pytest $(ARGS)

test-gpu: setup ## Run the tests that need a GPU
	TEST_DEVICE=cuda $(BIN)/python -m pytest $(ARGS)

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
	touch $@

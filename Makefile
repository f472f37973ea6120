PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
OLDER := .venv/transformers-4
TRL := .venv/trl
OLDEST ?= .venv/oldest-torch
OLDEST_TORCH := $(shell sed -n 's/^ *"torch>=\(.*\)",/\1/p' pyproject.toml)

.PHONY: demo test lint bench gpu-check

demo: .venv/.base
	$(BIN)/isotron train demo

test: lint $(OLDER) $(TRL)
	TRL=$(CURDIR)/$(TRL) TRANSFORMERS_4=$(CURDIR)/$(OLDER) $(BIN)/pytest --numprocesses 2 --dist loadfile --durations 10

.PHONY: test-oldest
test-oldest: $(OLDEST)/.dev $(OLDER) $(TRL)
	TRL=$(CURDIR)/$(TRL) TRANSFORMERS_4=$(CURDIR)/$(OLDER) $(OLDEST)/bin/pytest --numprocesses 2 --dist loadfile

.PHONY: test-install
test-install:
	PYTHON=$(PYTHON) scripts/test_install.sh

.PHONY: docs picture
docs: .venv/.base
	$(BIN)/python -m scripts.config_page

picture: .venv/.base
	$(BIN)/python -m scripts.picture

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(TRL)
	$(BIN)/python -m benchmarks.throughput small between wide-vocab experts
	$(BIN)/python -m benchmarks.throughput qwen3-0.6b --apart --turns 2
	$(BIN)/python -m benchmarks.muon
	$(BIN)/python -m benchmarks.learning
	$(BIN)/python -m benchmarks.generation
	PYTHONPATH=$(TRL) $(BIN)/python -m benchmarks.tuning
	$(BIN)/python -m benchmarks.tasks
	$(BIN)/python -m benchmarks.shakespeare
	$(BIN)/python -m benchmarks.saving
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.loss_memory
	$(BIN)/python -m benchmarks.data

# It installs nothing, so that it needs no network: run `make lint` first, or name a PYTHON that has the dev extra.
gpu-check:
	PYTHONPATH=$(CURDIR)/src $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu

# Exports are tested in transformers 4 too. It lies apart, with the two packages that it needs older.
$(OLDER): | .venv/.dev
	$(BIN)/python -m pip install --quiet --no-deps --target $@ transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.2

# A benchmark's peer. The tests read its copies of models' chat templates.
$(TRL): | .venv/.dev
	$(BIN)/python -m pip install --quiet --no-deps --target $@ trl==1.20.0

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch $@ .venv/.base

# The oldest torch that pyproject.toml allows, with the tested versions of the rest. Each torch caps setuptools.
$(OLDEST)/.dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(OLDEST)
	grep -v -e '^torch==' -e '^setuptools==' constraints.txt > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/constraints.txt 'torch==$(OLDEST_TORCH).0' --editable '.[dev]'
	touch $@

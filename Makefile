PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
OLDER := .venv/transformers-4
TRL := .venv/trl
BITSANDBYTES := .venv/bitsandbytes
TRITON := .venv/triton
TRITON_TESTS := tests/rehearsal/test_triton.py
SERVERS ?= .venv/servers
TEXT := ../shared/data/text
GPU_WHEELS := .gpu-wheels
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
GPU_PYTHON_VERSION ?= 3.12
OLDEST ?= .venv/oldest-torch
OLDEST_TORCH := $(shell sed -n 's/^ *"torch>=\(.*\)",/\1/p' pyproject.toml)

.PHONY: demo test lint bench

demo: .venv/.base
	$(BIN)/isotron train demo

test: lint $(OLDER) $(TRL) $(BITSANDBYTES)
	BITSANDBYTES=$(CURDIR)/$(BITSANDBYTES) TRL=$(CURDIR)/$(TRL) TRANSFORMERS_4=$(CURDIR)/$(OLDER) $(BIN)/pytest --numprocesses 2 --dist loadfile --durations 10 --ignore $(TRITON_TESTS)

.PHONY: test-quick
test-quick: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow' tests/config tests/model tests/objectives tests/optim tests/training/test_run.py

.PHONY: test-oldest
test-oldest: $(OLDEST)/.dev $(OLDER) $(TRL) $(BITSANDBYTES)
	BITSANDBYTES=$(CURDIR)/$(BITSANDBYTES) TRL=$(CURDIR)/$(TRL) TRANSFORMERS_4=$(CURDIR)/$(OLDER) $(OLDEST)/bin/pytest --numprocesses 2 --dist loadfile --ignore tests/rehearsal

# ARGS="--faults N --seed S" changes it.
.PHONY: soak
soak: .venv/.dev
	$(BIN)/python -m tests.soak $(ARGS)

# Exports answer in real Ollama and llama.cpp, on loopback. micromamba installs both.
.PHONY: test-ollama
test-ollama: $(TRL) $(SERVERS)/ollama $(SERVERS)/llama.cpp
	PATH="$$PATH:$(abspath $(SERVERS))/llama.cpp/bin" OLLAMA=$(abspath $(SERVERS))/ollama/bin/ollama TRL=$(CURDIR)/$(TRL) $(BIN)/pytest tests/interop/test_ollama.py

$(SERVERS)/%: | .venv/.dev
	micromamba create --yes --quiet --prefix $(abspath $@) --override-channels --channel conda-forge '$*=*=cpu*'

# Two nodes of torchrun, in network namespaces that only the test has. It needs Linux, iproute2 and util-linux.
.PHONY: test-nodes
test-nodes: .venv/.dev
	unshare --map-root-user --net $(BIN)/pytest tests/parallel/two_nodes.py

# The CPU kernels' tests, with their odd shapes, under AddressSanitizer.
.PHONY: test-sanitized
test-sanitized: .venv/.dev
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest --numprocesses 2 --capture sys tests/kernels/test_kernels.py

.PHONY: test-install
test-install:
	PYTHON=$(PYTHON) scripts/test_install.sh

.PHONY: docs picture
docs: .venv/.base
	$(BIN)/python -m scripts.config_page
	$(BIN)/python -m scripts.models_page

picture: .venv/.base
	$(BIN)/python -m scripts.picture

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(TRL)
	$(BIN)/python -m benchmarks.throughput small gpt2 odd-llama wide-vocab lora experts
	$(BIN)/python -m benchmarks.throughput qwen3-0.6b --apart --turns 2
	$(BIN)/python -m benchmarks.throughput gemma3 qwen3.5 gpt-oss --turns 3
	$(BIN)/python -m benchmarks.muon 96 256
	$(BIN)/python -m benchmarks.learning
	$(BIN)/python -m benchmarks.generation --turns 7
	$(BIN)/python -m benchmarks.precision --text $(TEXT)/wikitext2_valid.txt
	$(BIN)/python -m benchmarks.stream --text $(TEXT)/tinystories_2MiB.txt
	for case in loop law; do $(BIN)/python -m benchmarks.sweeps $$case || exit; done
	PYTHONPATH=$(TRL) $(BIN)/python -m benchmarks.tuning
	PYTHONPATH=$(TRL) $(BIN)/python -m benchmarks.tuning_defaults --processes 2
	for case in dpo distill on-policy grpo; do PYTHONPATH=$(TRL) $(BIN)/python -m benchmarks.post_training $$case --steps 1 || exit; done
	for case in dpo distill smollm2 grpo; do PYTHONPATH=$(TRL) $(BIN)/python -m benchmarks.post_training_defaults $$case || exit; done
	$(BIN)/python -m benchmarks.qlora 1b none nf4 int8 none nf4 int8
	$(BIN)/python -m benchmarks.qlora 7b nf4 --steps 2
	$(BIN)/python -m benchmarks.tasks --items 100
	$(BIN)/python -m benchmarks.shakespeare --turns 1 --seeds 5
	$(BIN)/python -m benchmarks.saving --saves 3
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.long_context
	$(BIN)/python -m benchmarks.cluster
	$(BIN)/python -m benchmarks.loss_memory
	$(BIN)/python -m benchmarks.data --text $(TEXT)/c4_sample.jsonl
	$(BIN)/python -m benchmarks.counts

# These two need no GPU. `make test` runs the rehearsal's tests among the others.
.PHONY: gpu-rehearsal gpu-triton
gpu-rehearsal: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder tests/rehearsal --ignore $(TRITON_TESTS)

gpu-triton: $(TRITON)
	TRITON=$(CURDIR)/$(TRITON) $(BIN)/pytest $(TRITON_TESTS)

# What a stock GPU image lacks. Its typing-extensions may be older than pydantic needs.
.PHONY: gpu-wheels gpu-check
gpu-wheels:
	rm -rf $(GPU_WHEELS)
	$(GPU_PYTHON) -m pip download --quiet --constraint constraints.txt --no-deps --dest $(GPU_WHEELS) \
		--only-binary :all: --implementation cp --python-version $(GPU_PYTHON_VERSION) \
		--platform manylinux_2_28_x86_64 --platform manylinux_2_17_x86_64 --platform manylinux2014_x86_64 \
		pydantic pydantic-core annotated-types typing-inspection typing-extensions tenacity chardet

# It installs nothing, so that it needs no network. STAGE names some stages, and ARGS=--help lists the rest.
gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu $(STAGE) $(ARGS)

# Exports are tested in transformers 4 too. It lies apart, with the two packages that it needs older.
$(OLDER): | .venv/.dev
	$(BIN)/python -m pip install --quiet --no-deps --target $@ transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.2

# A benchmark's peer, and the tests' oracle for post-training and for models' chat templates.
$(TRL): | .venv/.dev
	$(BIN)/python -m pip install --quiet --no-deps --target $@ trl==1.20.0

# QLoRA's oracle. It lies apart, since PEFT behaves differently once it can import it.
$(BITSANDBYTES): | .venv/.dev
	$(BIN)/python -m pip install --quiet --no-deps --target $@ bitsandbytes==0.51.0

# It lies apart, since torch behaves differently once it can import Triton.
$(TRITON): | .venv/.dev
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==3.7.1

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

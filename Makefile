# Each target sets up what it needs in .venv. TORCH picks another build, such as torch==2.11.0.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-all lint bench bench-attention bench-matmuls bench-mlps bench-models bench-thunder opinfo sanitize

demo: .venv/.demo
	$(BIN)/python examples/gpt2.py

test: .venv/.test
	$(PYTEST) -m "not slow" $(ARGS)

test-all: .venv/.test
	$(PYTEST) $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

opinfo: .venv/.test
	PYTHONPATH=test/helpers $(BIN)/python -m opinfo.sweep --table docs/coverage.md $(ARGS)

sanitize: .venv/.test
	$(BIN)/python test/sanitize.py $(ARGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks.kernels $(ARGS)

bench-attention: .venv/.bench
	$(BIN)/python -m benchmarks.attention $(ARGS)

bench-matmuls: .venv/.bench
	$(BIN)/python -m benchmarks.matmuls $(ARGS)

bench-mlps: .venv/.bench
	$(BIN)/python -m benchmarks.mlps $(ARGS)

bench-models: .venv/.bench
	$(BIN)/python -m benchmarks.models $(ARGS)

bench-thunder: .venv/.bench
	$(BIN)/python -m benchmarks.thunder_executors $(ARGS)

.venv/.torch:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	touch $@

# NVVM must be of torch's CUDA version. Beside a CPU build any will do.
.venv/.demo .venv/.bench .venv/.test .venv/.lint: .venv/.%: setup.py .venv/.torch
	cuda=$$($(BIN)/python -W ignore -c 'import torch; print((torch.version.cuda or "13").split(".")[0])') && \
	$(BIN)/python -m pip install --quiet --editable ".[cu$$cuda,$*]"
	touch $@

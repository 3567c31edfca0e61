# Each target sets up what it needs in $(VENV). Only Python 3.11 or newer and make are required.
PYTHON ?= python3
VENV ?= .venv
PINS ?=
WORKERS ?= auto

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-examples test-flags test-long test-torch test-install lint docs bench gpt2 lora bench-lora clean

demo: $(VENV)/has-examples
	$(BIN)/python -m examples.fine_tune

test: $(VENV)/has-dev
	$(BIN)/python -m pytest -q -n $(WORKERS) --dist loadfile -m "not example"

test-examples: $(VENV)/has-dev
	$(BIN)/python -m pytest -q -n $(WORKERS) --dist loadfile -m example

# JAX's upgrade flags change primitives and call stacks, and will be its default one day.
test-flags: $(VENV)/has-dev
	JAX_CUSTOM_JVP3=1 JAX_CUSTOM_VJP3=1 JAX_REMAT3=1 $(BIN)/python -m pytest -q -n $(WORKERS) --dist loadfile \
		tests/rules/test_gradients.py tests/rules/test_hooks.py tests/implicit tests/specialize/test_structures.py

# Each property test draws many unseeded examples, and each sampled product of cases runs whole.
test-long: $(VENV)/has-dev
	HYPOTHESIS_PROFILE=long $(BIN)/python -m pytest -q -n $(WORKERS)

test-torch: $(VENV)/has-dev $(VENV)/has-torch
	$(INSTALL) --no-deps google-tunix==0.1.7  # only its models are used, and they need none of its dependencies
	$(BIN)/python -m pytest -q tests/against_*.py

test-install: $(VENV)/has-dev
	$(BIN)/python -m pytest -q tests/installation.py

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.specialized

gpt2: $(VENV)/has-gpt2
	$(BIN)/python -m examples.new_tokens

lora: $(VENV)/has-lora
	$(BIN)/python -m examples.lora $(ARGS)

bench-lora: $(VENV)/has-torch
	$(BIN)/python -m benchmarks.lora

clean:
	rm -rf .venv .venv-* dist site .hypothesis .cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[$*]" $(PINS)
	touch $@

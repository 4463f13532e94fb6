# Each target creates the virtual environment that it needs. `make test TORCH=2.11.0` tests another torch.
PYTHON ?= python3
TORCH ?= 2.13.0
TORCH_MATRIX = 2.11.0 2.13.0 newest
VENV ?= .venv-$(TORCH)
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -n $(JOBS) --dist loadfile
JOBS ?= 2

.PHONY: demo test test-deepspeed test-slow test-matrix lint docs bench clean

# torch goes in first, so that the version asked for is the one that the rest is resolved against.
$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch$(if $(filter newest,$(TORCH)),,==$(TORCH))
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.product
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps megatron-core
	touch $@

$(VENV)/.deepspeed: $(VENV)/.dev
	$(BIN)/pip install --quiet deepspeed
	touch $@

demo: $(VENV)/.product
	$(BIN)/python examples/gpt.py

test: $(VENV)/.dev
	$(PYTEST) -m "not slow and not deepspeed"

test-deepspeed: $(VENV)/.deepspeed
	$(PYTEST) -m deepspeed tests/strategies/test_deepspeed.py

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow --timeout 3600

test-matrix:
	for version in $(TORCH_MATRIX); do $(MAKE) test test-deepspeed TORCH=$$version || exit 1; done

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.dev
	for name in meta_init compile export export_overhead sharding resume report; do \
		$(BIN)/python -m benchmarks.$$name || exit 1; \
	done

clean:
	rm -rf .venv-* build dist site outputs

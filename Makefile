# Each target but `gpu` creates the virtual environment that it needs. `make test TORCH=2.11.0` tests another torch.
PYTHON ?= python3
TORCH ?= 2.13.0
TORCH_MATRIX = 2.11.0 2.13.0 2.14.1 newest
VENV ?= .venv-$(TORCH)
BIN = $(VENV)/bin
JOBS ?= 2
# Few of the installed modules are ever imported, so Python compiles each when it first is, and must keep the result.
INSTALL = pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST = $(BIN)/python -m pytest -n $(JOBS) --dist loadfile --durations 10 $(ARGS)
BENCHMARKS = meta_init pretrained compile export export_overhead quantization encoding generation decoding aoti \
	sharding resume report

.PHONY: demo test test-fast test-cuda-standin test-deepspeed test-slow test-libraries test-matrix test-oldest \
	test-nightly test-wheel coverage lint docs bench gpu clean

# torch goes in first, so that the version asked for is the one that the rest is resolved against.
$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/$(INSTALL) torch$(if $(filter newest,$(TORCH)),,==$(TORCH))
	$(BIN)/$(INSTALL) --editable .
	touch $@

# megatron-core needs far more than its layers do, and onnxruntime-genai would add a second ONNX Runtime.
$(VENV)/.dev: $(VENV)/.product
	$(BIN)/$(INSTALL) --editable ".[dev]"
	$(BIN)/$(INSTALL) --no-deps megatron-core "onnxruntime-genai>=0.18"
	touch $@

$(VENV)/.deepspeed: $(VENV)/.dev
	$(BIN)/$(INSTALL) deepspeed
	touch $@

$(VENV)/.slow: $(VENV)/.dev
	$(BIN)/$(INSTALL) --editable ".[dev-slow]"
	touch $@

demo: $(VENV)/.product
	$(BIN)/python examples/gpt.py

test: $(VENV)/.dev
	$(PYTEST) -m "not slow and not deepspeed"

test-fast: $(VENV)/.dev
	$(PYTEST) -m "not (slow or deepspeed or distributed or inductor or heavy)"

# The one-GPU tests, on two stand-in CUDA devices (tests/hostcuda). They need processes of their own.
test-cuda-standin: $(VENV)/.dev
	HOSTCUDA=1 $(PYTEST) -m "gpu and not slow and not distributed"

test-deepspeed: $(VENV)/.deepspeed
	$(PYTEST) -m "deepspeed and not slow" tests/strategies/test_deepspeed.py tests/test_saved_configs.py

# Other people's loaders for a model folder. transformers.js needs Node.
.venv-loaders/.ready: tests/loaders/requirements.txt
	$(PYTHON) -m venv .venv-loaders
	.venv-loaders/bin/$(INSTALL) --requirement tests/loaders/requirements.txt
	npm install --silent --ignore-scripts --prefix .venv-loaders @huggingface/transformers@4.3.2
	touch $@

test-slow: $(VENV)/.slow $(VENV)/.deepspeed .venv-loaders/.ready
	$(PYTEST) -m slow --timeout 3600

.venv-libraries/.ready: pyproject.toml tests/libraries/requirements.txt
	$(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/$(INSTALL) --editable . --requirement tests/libraries/requirements.txt
	touch $@

test-libraries: .venv-libraries/.ready
	.venv-libraries/bin/python -m pytest -m slow --timeout 3600 tests/libraries

test-matrix:
	for version in $(TORCH_MATRIX); do $(MAKE) test test-deepspeed TORCH=$$version || exit 1; done

test-nightly:
	$(PYTHON) -m venv --clear .venv-nightly
	.venv-nightly/bin/$(INSTALL) --pre torch --index-url $(or $(NIGHTLY_INDEX),$(error Set NIGHTLY_INDEX to PyTorch's index of nightly builds))
	$(MAKE) test test-deepspeed TORCH=newest VENV=.venv-nightly
	.venv-nightly/bin/python -m pytest -m slow tests/test_workarounds.py

# Every dependency at its lower bound, on Python 3.11. Tests that need an optional package skip themselves.
.venv-oldest/.ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-oldest
	sed -n '/^dependencies/,/^]/s/^ *"\(.*\)>=\(.*\)",$$/\1==\2/p' pyproject.toml > .venv-oldest/oldest.txt
	.venv-oldest/bin/$(INSTALL) --editable . --requirement .venv-oldest/oldest.txt \
		hypothesis pytest pytest-timeout pytest-xdist rich scipy
	touch $@

test-oldest: BIN = .venv-oldest/bin
test-oldest: .venv-oldest/.ready
	$(PYTEST) -m "not slow and not deepspeed" -W default::DeprecationWarning

# Installs the wheel in a new environment, and runs the README's first example away from the source.
test-wheel:
	rm -rf build dist
	$(PYTHON) -m venv --clear .venv-wheel
	.venv-wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist .
	.venv-wheel/bin/$(INSTALL) torch$(if $(filter newest,$(TORCH)),,==$(TORCH)) dist/*.whl
	awk '/^```$$/ && inside {exit} inside; /^```python$$/ {inside = 1}' README.md > dist/example.py
	cd dist && ../.venv-wheel/bin/lightning-forge --version && ../.venv-wheel/bin/python example.py

coverage: $(VENV)/.dev
	$(PYTEST) -m "not slow and not deepspeed" --cov --cov-report term --cov-report html

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.dev
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit 1; done

# Uses the Python that is active, and installs nothing.
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

clean:
	rm -rf .venv-* .coverage build dist htmlcov site outputs

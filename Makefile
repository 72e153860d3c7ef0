# `make demo` and `make test` do all their own set-up, in the virtual environment .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow memcheck lint benchmark clean

demo: $(VENV)/demo.installed
	$(BIN)/python apps/demo.py

# The kernel cache starts empty, so that the tests run the compiler and not its old results.
PYTEST = cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && \
	PYHALGRAD_CACHE_DIR="$$cache" $(BIN)/python -m pytest -n 2 --dist loadfile

test: lint
	$(PYTEST)

test-slow: $(VENV)/test.installed
	$(PYTEST) -m slow

# Tests with kernels and drivers under AddressSanitizer. ARGS are pytest's.
memcheck: $(VENV)/test.installed
	$(BIN)/python tests/memcheck.py -m pytest $(or $(ARGS),tests/test_random_pipelines.py)

lint: $(VENV)/test.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(VENV)/test.installed
	$(BIN)/python benchmarks/run.py

clean:
	rm -rf "$(VENV)" build

$(BIN)/python:
	$(PYTHON) -m venv "$(VENV)"

# Python files are read from the checkout, so only these call for a new build.
$(VENV)/%.installed: pyproject.toml CMakeLists.txt $(wildcard pyhalgrad/native/*) | $(BIN)/python
	@echo "Installing pyhalgrad. Compiling its filters takes a few minutes the first time."
	$(BIN)/python -m pip install --editable ".[$*]" --config-settings build-dir=build/editable
	touch "$@"

# For an environment that has pyhalgrad and the CUDA builds of PyTorch, JAX and CuPy.
.PHONY: gpu
gpu:
	$(PYTHON) -m pytest tests/test_cuda_frameworks.py tests/test_cuda_limits.py
	$(PYTHON) benchmarks/run.py --device cuda --works vjp $(ARGS)

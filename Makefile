PYTHON ?= python3
VENV ?= .venv
BENCHMARKS ?= first_hit bundles insert verify builds launches triton_compile startup leaks
BIN := $(abspath $(VENV))/bin

.PHONY: demo test test-gpu test-lowest lint bench stress kernel_meta clean

demo: $(VENV)/.installed
	@PATH="$(BIN):$$PATH" sh fixtures/demo.sh

test: $(VENV)/.installed-dev
	"$(BIN)/python" -m pytest -n auto $(PYTEST_ARGS)
	@if nvidia-smi -L >/dev/null 2>&1; then $(MAKE) test-gpu; fi

# Apart from the others, which load a double of the driver.
test-gpu: $(VENV)/.installed-dev
	"$(BIN)/python" -m pytest -m gpu $(PYTEST_ARGS)

# With the oldest version of each dependency that pyproject.toml allows. cuda.core needs later bindings than we do.
NEED_CUDA_CORE := tests/test_adapters.py tests/test_docs.py
test-lowest:
	$(PYTHON) -m venv "$(VENV)/lowest"
	sed -n '/^dependencies/,/^dev = /p' pyproject.toml | grep -oE '[a-z-]+>=[0-9.]+' | sed 's/>=/==/' >"$(VENV)/lowest/pins"
	"$(VENV)/lowest/bin/python" -m pip install --quiet --constraint "$(VENV)/lowest/pins" --editable ".[dev,all,runtimes]"
	"$(VENV)/lowest/bin/python" -m pytest -n auto $(addprefix --ignore=,$(NEED_CUDA_CORE)) $(PYTEST_ARGS)
	"$(VENV)/lowest/bin/python" -m pip install --quiet --upgrade cuda-bindings
	"$(VENV)/lowest/bin/python" -m pytest -n auto $(NEED_CUDA_CORE) $(PYTEST_ARGS)

lint: $(VENV)/.installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

# From a real install, with bytecode: an editable one adds its own start-up to every process.
bench:
	$(PYTHON) -m venv "$(VENV)/bench"
	rm -rf build
	"$(VENV)/bench/bin/python" -m pip install --quiet ".[all,runtimes]" diskcache cupy-cuda13x jax
	for name in $(BENCHMARKS); do "$(VENV)/bench/bin/python" benchmarks/$$name.py || exit; done

stress: $(VENV)/.installed-dev
	"$(BIN)/python" benchmarks/stress.py

# The example pairs. This needs nvcc, but no GPU.
kernel_meta:
	$(PYTHON) fixtures/cuda/build_kernel_meta.py

clean:
	rm -rf "$(VENV)" build dist *.egg-info .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install --quiet --editable .
	@touch "$@"

$(VENV)/.installed-dev: $(VENV)/.installed
	"$(BIN)/python" -m pip install --quiet --editable ".[dev,all,runtimes]"
	@touch "$@"

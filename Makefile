PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --disable-pip-version-check --constraint constraints.txt

# The stamp's name tells whether there was a compiler, so that installing one rebuilds the kernels.
COMPILER := $(shell command -v $(lastword $(CXX)) || command -v c++ || command -v clang++)
INSTALLED := .venv/installed-$(if $(COMPILER),native,reference)
SOURCES := pyproject.toml constraints.txt CMakeLists.txt $(wildcard engine/kernels/native engine/kernels/native/*)
# What the GPU's tests need besides torch and Triton.
GPU_PACKAGES := fastapi httptools httpx jinja2 llguidance msgspec prometheus-client pydantic-settings pytest-xdist rich \
	safetensors structlog transformers uvicorn uvloop

.PHONY: run test test-deploy test-cuda-kernels test-gpu gpu-wheels lint format install settings-doc

run: $(INSTALLED)
	@exec $(BIN)/octavo serve

test: lint
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest --numprocesses 2 --dist loadfile

test-cuda-kernels: $(INSTALLED) .venv/triton-installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/cuda

test-gpu:
	@if $(PYTHON) -c 'import torch, triton' 2>/dev/null; then \
		test -d build/wheels || $(MAKE) gpu-wheels || exit; tests/cuda/on_gpu.sh $(PYTHON) build/wheels; \
		else $(MAKE) .venv/triton-installed && tests/cuda/on_gpu.sh $(BIN)/python; fi

# numpy stays the host's, like torch and Triton, which were built against it.
gpu-wheels: | $(BIN)/pip
	rm -rf build/wheels build/gpu-packages
	$(BIN)/pip download --quiet --constraint constraints.txt --only-binary :all: --dest build/wheels \
		$(if $(GPU_PYTHON),--python-version $(GPU_PYTHON)) pip $(GPU_PACKAGES) || { rm -rf build/wheels; exit 1; }
	rm build/wheels/numpy-*

test-deploy: $(INSTALLED)
	$(BIN)/pytest -m deploy tests/deploy

lint: $(INSTALLED) .venv/ray-installed .venv/triton-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

install: $(INSTALLED)

settings-doc: $(INSTALLED)
	$(BIN)/python -m config.reference docs/settings.md

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "Octavo needs Python 3.11 or newer, but $(PYTHON) is $$($(PYTHON) --version 2>/dev/null || echo missing)." \
			"Name another one, as in: make run PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv

# The build tools live in .venv, so that they are pinned too and a rebuild compiles only what changed.
$(INSTALLED): $(SOURCES) | $(BIN)/pip
	@test -n "$(COMPILER)" || echo "No C++ compiler was found, so Octavo will run on its slow reference kernels." \
		"Install g++ or clang++ and run make again to build the native ones." >&2
	@rm -f .venv/installed-*
	$(PIP) --quiet scikit-build-core nanobind cmake ninja
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --editable '.[dev]'
	@touch $@

# Apart from the rest, so that `make run` does without them.
.venv/ray-installed: constraints.txt | $(INSTALLED)
	$(PIP) --quiet 'ray[serve]'
	@touch $@

.venv/triton-installed: constraints.txt | $(INSTALLED)
	$(PIP) --quiet triton
	@touch $@

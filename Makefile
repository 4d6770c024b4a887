PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --disable-pip-version-check --no-compile --constraint constraints.txt

# The stamp's name tells whether there was a compiler, so that installing one rebuilds the kernels.
COMPILER := $(shell command -v $(lastword $(CXX)) || command -v c++ || command -v clang++)
INSTALLED := .venv/installed-$(if $(COMPILER),native,reference)
SOURCES := pyproject.toml constraints.txt CMakeLists.txt $(wildcard engine/kernels/native engine/kernels/native/*)

.PHONY: run test test-deploy lint format install settings-doc

run: $(INSTALLED)
	@exec $(BIN)/octavo serve

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-deploy: $(INSTALLED)
	$(BIN)/pytest -m deploy tests/deploy

lint: $(INSTALLED) .venv/ray-installed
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

# Apart from the rest, so that `make run` does without it.
.venv/ray-installed: constraints.txt | $(INSTALLED)
	$(PIP) --quiet 'ray[serve]'
	@touch $@

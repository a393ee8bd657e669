# Every target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CXX_FILES = $(shell find csrc benchmarks -name '*.cpp' -o -name '*.h')

# Compiling every installed module takes minutes, so Python caches just those that get imported.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint format benchmark libraries operators sanitize sanitize-threads matrix extension clean

demo: $(VENV)/runs
	PYTHONPATH=. $(BIN)/python examples/demo.py

quick: extension
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadgroup -m 'not (slow or install or network)'

test: lint extension
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup
	$(BIN)/python -m pytest --simulated-device

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/ready
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_FILES)

benchmark: extension
	$(BIN)/python -m benchmarks $(SUITES)

libraries: extension
	$(INSTALL) -r requirements.txt -r tests/libraries/requirements.txt
	if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.version.cuda)'; then \
	  $(INSTALL) -r tests/libraries/requirements-cuda.txt; fi
	$(BIN)/python -m pytest tests/libraries

operators: extension
	$(BIN)/python -m tests.csrc.operator_sweep

sanitize: $(VENV)/ready
	tools/sanitize.sh $(BIN)/python

sanitize-threads: $(VENV)/ready
	tools/sanitize-threads.sh $(BIN)/python

matrix: $(VENV)/tools-ready
	PATH="$(abspath $(VENV)/tools/bin):$$PATH" tools/matrix.sh $(TORCH)

extension: $(VENV)/ready
	$(BIN)/python -m gradwalk build

# Only what gradwalk itself needs.
$(VENV)/runs: requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -r requirements.txt
	touch $@

$(VENV)/ready: $(VENV)/runs requirements-dev.txt
	$(INSTALL) -r requirements-dev.txt
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(INSTALL) --no-build-isolation deepspeed==0.20.3
	touch $@

# Apart, so that the matrix does not wait for a torch that it will not use.
$(VENV)/tools-ready:
	$(PYTHON) -m venv $(VENV)/tools
	$(VENV)/tools/bin/python -m pip install --quiet uv==0.13.15
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache

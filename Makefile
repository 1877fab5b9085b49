BIN := .venv/bin
VERSION := $(shell cat .python-version)
INSTALL := $(BIN)/pip install --constraint constraints.txt
# $(call is_wanted,PROGRAM) succeeds if PROGRAM is the Python that .python-version names.
is_wanted = $(1) -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")' 2>/dev/null
PYTHON ?= $(shell for python in python$(VERSION) python3 python "$$(uv python find $(VERSION) 2>/dev/null)"; do \
	$(call is_wanted,"$$python") && echo "$$python" && break; done)

.PHONY: demo test lint bench gpu-report venv

demo: .venv/.core
	$(BIN)/flowsim demo

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: .venv/.core
	$(INSTALL) --quiet -e ".[bench]"
	$(BIN)/flowsim bench

# A GPU image often has its own torch and no network. There the report runs from source, and installs nothing.
gpu-report:
	@if [ ! -e .venv ] && python3 -c 'import torch' 2>/dev/null; then python3 tools/gpu_report.py $(ARGS); \
	else $(MAKE) .venv/.cuda && $(BIN)/python tools/gpu_report.py $(ARGS); fi

venv:
	@if [ -e $(BIN)/pip ]; then \
		$(call is_wanted,$(BIN)/python) || { \
			echo ".venv was not made with Python $(VERSION). Delete or rename it, and run make again." >&2; exit 1; }; \
	elif $(call is_wanted,"$(PYTHON)"); then \
		"$(PYTHON)" -m venv .venv; \
	else \
		echo "flowsim-gym needs Python $(VERSION), because some of its libraries have no build for a later one." >&2; \
		echo "Get it with 'uv python install $(VERSION)', with 'pyenv install $(VERSION)' or from python.org," >&2; \
		echo "and run make again. If it is not on your PATH, run: make PYTHON=/path/to/python$(VERSION)" >&2; \
		exit 1; \
	fi

.venv/.core: pyproject.toml constraints.txt | venv
	$(INSTALL) -e ".[av2]"
	touch $@

.venv/.dev: pyproject.toml constraints.txt | venv
	$(INSTALL) --quiet -e ".[dev]"
# The devkit pins numpy below 2 and MoviePy pins Pillow below 12, but both run on the releases that most users have.
	$(INSTALL) --quiet --no-deps --upgrade nuscenes-devkit==1.2.0 pillow
	touch .venv/.core $@

.venv/.cuda: .venv/.dev
	$(INSTALL) --quiet --no-warn-conflicts -e ".[cuda]"
	touch $@

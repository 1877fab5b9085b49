PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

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
	$(BIN)/pip install --quiet -e ".[bench]"
	$(BIN)/flowsim bench

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt -e ".[av2]"
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt -e ".[dev]"
# The nuscenes extra would take numpy back to 1.26. The devkit runs on numpy 2, given just what it imports.
	$(BIN)/pip install --quiet --no-compile --no-deps nuscenes-devkit==1.2.0
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts \
		cachetools descartes opencv-python-headless pyquaternion scikit-learn
	touch .venv/.core $@

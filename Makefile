PYTHON ?= python3
VENV ?= .venv
# `make setup EXTRA=gpu` installs the GPU builds of the optional packages.
EXTRA ?= cpu
# `make setup TORCH=torch==2.13.0` chooses among the PyTorch releases that setup.cfg allows.
TORCH ?= torch
BIN := $(VENV)/bin
# --no-loadscope-reorder keeps the test files in order. By default, xdist runs the files with few tests last.
# Those are the slowest files, so one core would be left working alone at the end.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: setup demo test test-slow test-all lint

setup: $(VENV)/installed

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[$(EXTRA),dev]"
	# The tests check our files against InsightFace. --no-deps keeps it from replacing OpenCV's headless build.
	$(BIN)/pip install --quiet --no-deps "insightface>=2.1,<3"
	touch $@

demo: setup
	$(BIN)/facenoise train demo

test: setup
	$(PYTEST) -m "not slow"

test-slow: setup
	$(PYTEST) -m slow

test-all: test test-slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

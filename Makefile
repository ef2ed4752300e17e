PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.quackc-installed

.PHONY: build test lint format setup clean

build: setup
	$(BIN)/quackc build specs/gemm.yaml

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

setup: $(INSTALLED)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# An editable install compiles the launcher in place, so it is repeated when the C sources change.
$(INSTALLED): pyproject.toml setup.py $(shell find quackc/runtime/csrc -type f) | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q quackc
	touch $@

clean:
	rm -rf build dist *.egg-info $(INSTALLED) quackc/runtime/*.so

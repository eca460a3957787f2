PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint install

train: install
	$(BIN)/python train.py $(ARGS)

# Three workers keep two cores busy, since many tests wait for other processes.
test: install
	$(BIN)/python -m pytest -n 3 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

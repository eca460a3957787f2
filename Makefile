PYTHON ?= python3
RESULTS ?= runs/gpu-check
BIN := .venv/bin
# Three workers keep two cores busy, since many tests wait for other processes.
PYTEST := $(BIN)/python -m pytest -n 3 --dist worksteal

.PHONY: train test gpu-check lint install

train: install
	$(BIN)/python train.py $(ARGS)

test: install
	$(PYTEST) $(ARGS)
ifndef ARGS
	$(PYTEST) tests/device --device sim
	$(PYTEST) tests/device --device real
endif

# With WHEELS, it needs no network: it runs in $(PYTHON), and adds that folder's packages.
gpu-check: $(if $(WHEELS),,install)
	$(if $(WHEELS),$(PYTHON),$(BIN)/python) scripts/gpu_check.py --out $(RESULTS) $(WHEELS:%=--wheels %)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
ifdef TORCH_INDEX
	$(BIN)/python -m pip install --index-url $(TORCH_INDEX) torch torchaudio torchvision
endif
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

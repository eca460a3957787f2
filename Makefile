PYTHON ?= python3
RESULTS ?= runs/gpu-check
BIN := .venv/bin
# Three workers keep two cores busy, since many tests wait for other processes.
WORKERS := 3
PYTEST := $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal
OLDEST := lightning==2.4.0 transformers==5.22.0 accelerate==1.3.0
TRAINER_TESTS := $(foreach name,hosts lightning transformers,tests/integrations/test_$(name).py)

.PHONY: train test test-further test-oldest gpu-check lint install

train: install
	$(BIN)/python train.py $(ARGS)

# Every kind of test, without the slow further cases. With ARGS, exactly those that it names.
test: install
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	$(PYTEST) -m 'not further'
	$(MAKE) test-oldest CASES=stock_trainers_weights WORKERS=0
	$(PYTEST) -n 2 -m 'not further' tests/device --device sim
endif

# All that `make test` leaves out.
test-further: install
	$(PYTEST) -m further
	$(MAKE) test-oldest CASES='not stock_trainers_weights'
	$(PYTEST) -m further tests/device --device sim
	$(PYTEST) tests/device --device real

# The other trainers, in the oldest versions that pyproject.toml allows.
test-oldest: .venv/oldest/installed
	PYTHONPATH=$(CURDIR)/.venv/oldest $(PYTEST) $(TRAINER_TESTS) -k '$(CASES)'

.venv/oldest/installed: .venv/installed
	rm -rf $(@D)
	$(BIN)/python -m pip install --no-deps --target $(@D) $(OLDEST)
	touch $@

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

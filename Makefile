PYTHON ?= python3
RESULTS ?= runs/gpu-check
BIN := .venv/bin
# Three workers keep two cores busy, since many tests wait for other processes.
WORKERS := 3
PYTEST := $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal
OLDEST := lightning==2.4.0 transformers==5.22.0 accelerate==1.3.0
OLDEST_TORCH := torch==2.11.0 torchvision==0.26.0 torchaudio==2.11.0
LOCK := requirements-lock.txt
TRAINER_TESTS := $(foreach name,trainers lightning transformers,tests/integrations/test_$(name).py)
# The tests that lean most on torch's own behaviour, and on its private names.
TORCH_TESTS := $(addprefix tests/,test_private_names.py checks numerics state tracing \
	healing/test_faults.py integrations/test_protect.py integrations/test_found_state.py \
	released/test_v2.py \
	trainer/test_other_models.py data/test_shared_memory.py distributed/test_protect.py)

.PHONY: train test test-further test-oldest test-oldest-torch gpu-check lint install lock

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
	$(MAKE) test-oldest-torch
	$(PYTEST) -m further tests/device --device sim
	$(PYTEST) tests/device --device real

# The other trainers, in the oldest versions that pyproject.toml allows.
test-oldest: .venv/oldest/installed
	PYTHONPATH=$(CURDIR)/.venv/oldest $(PYTEST) $(TRAINER_TESTS) -k '$(CASES)'

.venv/oldest/installed: .venv/installed
	rm -rf $(@D)
	$(BIN)/python -m pip install --no-deps --target $(@D) $(OLDEST)
	touch $@

# A part of the tests, on the oldest torch that pyproject.toml allows.
test-oldest-torch: .venv/oldest-torch/installed
	PYTHONPATH=$(CURDIR)/.venv/oldest-torch $(PYTEST) -m 'not further' $(TORCH_TESTS)

.venv/oldest-torch/installed: .venv/installed
	rm -rf $(@D)
	grep -vE '^(torch|setuptools)' $(LOCK) > .venv/lock-without-torch.txt
	$(BIN)/python -m pip install $(TORCH_INDEX:%=--extra-index-url %) \
		--constraint .venv/lock-without-torch.txt --target $(@D) $(OLDEST_TORCH)
	touch $@

# With WHEELS, it needs no network: it runs in $(PYTHON), and adds that folder's packages.
gpu-check: $(if $(WHEELS),,install)
	$(if $(WHEELS),$(PYTHON),$(BIN)/python) scripts/gpu_check.py --out $(RESULTS) $(WHEELS:%=--wheels %)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

.venv/installed: pyproject.toml $(LOCK)
	$(PYTHON) -m venv .venv
ifdef TORCH_INDEX
	$(BIN)/python -m pip install --index-url $(TORCH_INDEX) $$(grep -E '^torch(audio|vision)?==' $(LOCK))
endif
	$(BIN)/python -m pip install --constraint $(LOCK) --editable '.[dev]'
	touch $@

# Pin what .venv holds now. Upgrade there first, and run .ci/run afterwards.
lock:
	{ grep '^#' $(LOCK); $(BIN)/python -m pip list --format freeze --exclude-editable \
		| grep -viE '^(nvidia|cuda|triton|pip=)' | sed 's/+.*//'; } > $(LOCK).new
	mv $(LOCK).new $(LOCK)

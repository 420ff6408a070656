PYTHON ?= python3
# cuda where nvidia-smi lists a GPU, otherwise cpu.
DEVICE ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo cuda || echo cpu)
BIN := .venv/bin
INSTALLED := .venv/installed-$(DEVICE)
CLIENTS := .venv-clients
COMPILE := $(BIN)/uv pip compile --quiet --generate-hashes --universal --python-version 3.11 --no-header --no-annotate
LOCK := $(COMPILE) pyproject.toml --group dev --extra bench
# Without cached bytecode, every engine would compile another release of vLLM anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test own-engines shared-engines scripted-fleets scripted-routers scripted-rest test-slow test-fast test-families test-clients test-operations lint proto docs lock bench chaos vllm-drift

install: $(INSTALLED)

$(BIN)/uv: requirements/uv.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "pdserve needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements/uv.txt
	@touch $@

# The lock is complete, so nothing is resolved again.
$(INSTALLED): pyproject.toml requirements/$(DEVICE).txt $(BIN)/uv
	@rm -f .venv/installed-*
	$(BIN)/uv pip sync --python $(BIN)/python --compile-bytecode requirements/$(DEVICE).txt requirements/uv.txt
	$(BIN)/uv pip install --python $(BIN)/python --quiet --no-deps --editable .
	@touch $@

demo: install
	$(BIN)/python -m scripts.demo

test: install
ifdef VLLM
	folder=$$($(BIN)/python -m scripts.releases $(VLLM)) && PYTHONPATH=$$folder $(BIN)/pytest tests/e2e $(ARGS)
else ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(MAKE) --jobs=$(if $(filter cuda,$(DEVICE)),1,4) --keep-going --output-sync=target own-engines scripted-fleets scripted-routers scripted-rest
endif

# The parts of `make test`. Each leaves a core idle for much of its time. Engines that start on one GPU at
# once misjudge its free memory, so there they take turns.
PYTEST := $(BIN)/pytest -m "not slow"

own-engines: lint
	$(PYTEST) tests/e2e/own_engines
	$(PYTEST) tests/unit tests/simulated

shared-engines:
	$(PYTEST) tests/e2e/shared_stack tests/e2e/destructive

# These mostly wait, but not well while engines start.
scripted-fleets: shared-engines
	$(PYTEST) tests/integration/router/fleet tests/integration/router/scheduling

scripted-routers: shared-engines
	$(PYTEST) tests/integration/router --ignore=tests/integration/router/fleet --ignore=tests/integration/router/scheduling

scripted-rest: shared-engines
	$(PYTEST) tests/integration --ignore=tests/integration/router

test-slow: install
	$(BIN)/pytest -m slow $(ARGS)

test-families: install
	EVERY_RELEASE=1 $(BIN)/pytest tests/simulated tests/families $(ARGS)

$(CLIENTS)/installed: requirements/clients.txt $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(CLIENTS)
	$(BIN)/uv pip sync --python $(CLIENTS)/bin/python requirements/clients.txt
	@touch $@

test-clients: install $(CLIENTS)/installed
	CLIENTS_PYTHON=$(abspath $(CLIENTS))/bin/python $(BIN)/pytest tests/clients $(ARGS)

# Needs Prometheus, etcd and Kubernetes' programs on the PATH: see docs/development.md.
test-operations: install
	$(BIN)/pytest tests/operations $(ARGS)

test-fast: install
	$(PYTEST) tests/unit tests/integration $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -m scripts.generate --check

# Both rewrite the stubs and the generated reference pages.
proto docs: install
	$(BIN)/python -m scripts.generate

lock: $(BIN)/uv
	$(LOCK) --extra cpu --override requirements/cpu-override.txt -o requirements/cpu.txt
	$(LOCK) --extra cuda -o requirements/cuda.txt
	$(COMPILE) --group clients -o requirements/clients.txt

bench: install
	$(BIN)/python -m scripts.compare $(ARGS)

chaos: install
	$(BIN)/python -m scripts.chaos $(ARGS)

vllm-drift: install
	$(BIN)/python -m scripts.vllm_drift $(VLLM)

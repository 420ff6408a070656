PYTHON ?= python3
# cuda where nvidia-smi lists a GPU, otherwise cpu.
DEVICE ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo cuda || echo cpu)
BIN := .venv/bin
INSTALLED := .venv/installed-$(DEVICE)
LOCK := $(BIN)/uv pip compile pyproject.toml --quiet --group dev --extra bench --generate-hashes \
	--universal --python-version 3.11 --no-header --no-annotate

.PHONY: install demo test test-fast lint proto docs lock bench chaos vllm-drift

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

test: lint
	$(BIN)/pytest $(ARGS)

test-fast: install
	$(BIN)/pytest tests/unit tests/integration $(ARGS)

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

bench: install
	$(BIN)/python -m scripts.compare $(ARGS)

chaos: install
	$(BIN)/python -m scripts.chaos $(ARGS)

vllm-drift: install
	$(BIN)/python -m scripts.vllm_drift $(VLLM)

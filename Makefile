PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
SGLANG_INSTALLED := .venv-sglang/installed
GPU_INSTALLED := .venv-gpu/installed
PYTEST := SGLANG_PYTHON=.venv-sglang/bin/python $(BIN)/pytest
TWO_AT_ONCE := -n 2 --dist loadfile

.PHONY: install train test install-sglang test-sglang test-soak install-gpu test-gpu lint bench dashboard

install: $(INSTALLED)

train: $(INSTALLED)
	$(BIN)/azr train config.toml $(ARGS)

test: $(INSTALLED)
	$(PYTEST) $(TWO_AT_ONCE) $(ARGS)

install-sglang: $(SGLANG_INSTALLED)

ifeq ($(shell uname -m),x86_64)
test-sglang: $(INSTALLED) $(SGLANG_INSTALLED)
	$(PYTEST) $(TWO_AT_ONCE) -m 'sglang and not soak' $(ARGS)
else
test-sglang:
	@echo "Skipped: running SGLang without a GPU is untried off x86-64."
endif

test-soak: $(INSTALLED) $(SGLANG_INSTALLED)
	$(PYTEST) -s -m soak $(ARGS)

install-gpu: $(GPU_INSTALLED)

test-gpu: $(GPU_INSTALLED)
	.venv-gpu/bin/pytest -m gpu $(ARGS)
	.venv-gpu/bin/python -m bench learner-gpu

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m bench $(ARGS)

dashboard: $(INSTALLED)
	$(BIN)/python scripts/dashboard.py

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(SGLANG_INSTALLED): scripts/install-sglang-cpu.sh
	PYTHON=$(PYTHON) scripts/install-sglang-cpu.sh .venv-sglang
	touch $@

$(GPU_INSTALLED): pyproject.toml constraints-gpu.txt
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet --constraint constraints-gpu.txt --editable '.[sglang,dev]'
	touch $@

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
SGLANG_INSTALLED := .venv-sglang/installed

.PHONY: install train test install-sglang test-sglang lint bench

install: $(INSTALLED)

train: $(INSTALLED)
	$(BIN)/azr train config.toml $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest $(ARGS)

install-sglang: $(SGLANG_INSTALLED)

ifeq ($(shell uname -m),x86_64)
test-sglang: $(INSTALLED) $(SGLANG_INSTALLED)
	SGLANG_PYTHON=.venv-sglang/bin/python $(BIN)/pytest -m sglang $(ARGS)
else
test-sglang:
	@echo "Skipped: running SGLang without a GPU is untried off x86-64."
endif

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m bench $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(SGLANG_INSTALLED): scripts/install-sglang-cpu.sh
	PYTHON=$(PYTHON) scripts/install-sglang-cpu.sh .venv-sglang
	touch $@

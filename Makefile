PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
SGLANG_INSTALLED := .venv-sglang/installed
GPU_INSTALLED := .venv-gpu/installed
GPU_SGLANG_INSTALLED := .venv-gpu/sglang/installed
PYTEST := SGLANG_PYTHON=.venv-sglang/bin/python $(BIN)/pytest
TWO_AT_ONCE := -n 2 --dist loadfile
# $(call install,ENVIRONMENT,EXTRA) installs azr with that extra, at the pinned versions.
install = $(1)/bin/uv pip install --quiet --python $(1) --constraint constraints.txt --editable '.[$(2)]'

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

install-gpu: $(GPU_SGLANG_INSTALLED)

test-gpu: $(GPU_SGLANG_INSTALLED)
	.venv-gpu/bin/pytest -m gpu $(ARGS)
	.venv-gpu/bin/python -m bench learner-gpu sampler-gpu

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(INSTALLED)
	$(call install,.venv,bench)
	$(BIN)/python -m bench $(ARGS)

dashboard: $(INSTALLED)
	$(BIN)/python scripts/dashboard.py

$(INSTALLED) $(GPU_INSTALLED): %/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --constraint constraints.txt uv
	$(call install,$*,dev)
	touch $@

$(SGLANG_INSTALLED): scripts/install-sglang-cpu.sh scripts/sglang-cpu.txt | $(INSTALLED)
	UV=$(BIN)/uv scripts/install-sglang-cpu.sh .venv-sglang
	touch $@

# SGLang has no build for azr's Python. It gets an environment of its own inside azr's, where azr finds it.
$(GPU_SGLANG_INSTALLED): constraints-gpu.txt | $(GPU_INSTALLED)
	.venv-gpu/bin/uv venv --quiet --clear --no-project --python '>=3.11,<3.14' .venv-gpu/sglang
	.venv-gpu/bin/uv pip install --quiet --python .venv-gpu/sglang --no-deps --requirement constraints-gpu.txt
	touch $@

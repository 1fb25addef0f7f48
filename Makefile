PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most of what is installed is never imported, so it is not compiled.
INSTALL ?= $(BIN)/pip install --no-compile
# The tests start many Pythons, and each would compile the whole package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint package aarch64 aarch64-peers mali

demo: $(VENV)/.shoal
	$(BIN)/shoal demo

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder \
		$(if $(SLOW),,-m 'not slow')

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

package: $(BIN)/uv
	UV=$(abspath $<) PYTHON=$(PYTHON) .ci/package

# AArch64 Python, for the tests that run under qemu. It needs Debian's apt and dpkg, but not root.
aarch64: $(VENV)/.test
	rm -rf build/aarch64
	tools/aarch64_sysroot.sh build/aarch64 $(BIN)/pip $(AARCH64_WHEELS)

# For benchmarks/arm/estimate.py.
aarch64-peers: AARCH64_WHEELS = $(shell $(BIN)/pip freeze | grep -E '^(ai.edge.litert|onnx|onnxruntime)==')
aarch64-peers: aarch64

# Mesa's Mali compiler, for the tests that build GpuAcc's kernels with it. It needs the same.
mali:
	rm -rf build/mali
	tools/mali_sysroot.sh build/mali

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# It makes an environment in seconds, where pip takes minutes.
$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install --quiet uv

$(VENV)/.shoal: pyproject.toml | $(BIN)/pip
	$(INSTALL) --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(INSTALL) --quiet --editable '.[$*]'
	touch $@

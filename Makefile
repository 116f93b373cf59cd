# Every target makes the environments that it needs.
PYTHON ?= python3
BIN := .venv/bin
# Tests start many Pythons, and without cached bytecode each takes seconds longer to import a framework.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint test-main test-mxnet test-peers test-install test-gpu compile-gpu bench-gpu demo bench clean
.PHONY: bench-fuse bench-scans test-torch-range test-lower-bounds test-aarch64 test-windows

# Installing and linting keep only one core busy, so MXNet's tests run beside them.
test:
	$(MAKE) --no-print-directory --jobs=2 --output-sync=target lint test-mxnet
	$(MAKE) --no-print-directory test-main

lint: .venv/main.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python scripts/check_folders.py

# Test processes share the cores, so idle OpenMP threads must sleep rather than spin.
test-main: .venv/main.done .venv-mxnet/mxnet.done
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n 2 --dist loadfile

test-mxnet: .venv-mxnet/mxnet.done
	OMP_WAIT_POLICY=PASSIVE .venv-mxnet/bin/pytest -q -n 2 --dist loadfile --frameworks numpy,mxnet

test-peers: .venv-peers/peers.done
	.venv-peers/bin/pytest -q tests/peers/test_*.py

test-install:
	scripts/test_install.sh

# Each of these is slow, has environments of its own, and stays out of CI. docs/platforms.md describes them.
test-torch-range test-lower-bounds test-aarch64 test-windows:
	PYTHON=$(PYTHON) scripts/$(subst -,_,$@).sh

# These two need an NVIDIA GPU, and fail without one.
test-gpu: .venv/gpu.done
	$(BIN)/pytest -q tests/gpu/test_*.py
	$(BIN)/pytest -q tests/conformance --frameworks cuda

bench-gpu: .venv/gpu.done
	$(BIN)/python -m benchmarks.gpu

# Compiles the whole catalogue for sm_80 and sm_90. It needs no GPU.
compile-gpu: .venv/gpu.done
	$(BIN)/python -m scripts.compile_gpu

# The native part is optional, so the demo goes on if it cannot be built.
demo: .venv/demo.done
	$(BIN)/gradsmith build || true
	$(BIN)/python examples/binary_digits.py

bench-fuse bench-scans: .venv-peers/peers.done
	.venv-peers/bin/gradsmith build
	.venv-peers/bin/python -m benchmarks.$(subst bench-,,$@)

bench: .venv/main.done
	$(BIN)/gradsmith build
	set -e; for name in ops quantisers overhead layouts training scale; do $(BIN)/python -m benchmarks.$$name; done

.venv/%.done: requirements/%.txt requirements/common.txt requirements/gpu.txt pyproject.toml
	$(install)

.venv-mxnet/%.done: requirements/%.txt requirements/common.txt pyproject.toml
	$(install)

.venv-peers/%.done: requirements/%.txt requirements/peers-only.txt requirements/common.txt pyproject.toml
	$(install)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps -r requirements/peers-only.txt

define install
test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile -r $< -e .
touch $@
endef

clean:
	rm -rf .venv .venv-* build dist

# `make quickstart` and `make test` install what is missing into .venv, then do their job.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The version that the tests and the benchmarks ran on.
TORCH ?= torch==2.13.0
VERL ?= verl==0.9.1
VERL_VENV ?= $(VENV)-verl
VLLM_VENV ?= $(VENV)-vllm
NATIVE := pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/simd/*)
KERNEL_SUITE := $(addprefix tests/,kernels/test_gemm.py kernels/test_instruction_sets.py kernels/test_attention.py kernels/test_delta.py kernels/test_rowwise.py test_exactness.py)
CARD_KIT := chardet chartkick clevercsv cloudpickle hypothesis loky platformdirs psutil pydantic pytest tomli-w xxhash
# Test files run side by side, so their idle threads must sleep and not spin.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile
# The tests again, on the GPU kernels under Triton's interpreter. Triton exists only on Linux.
INTERPRETED := $(if $(filter Linux,$(shell uname)),QARL_KERNELS=triton TRITON_INTERPRET=1 $(PYTEST),@true)

.PHONY: quickstart setup test test-slow test-emulated test-gpu test-integration test-ranks test-verl test-vllm lint generated bench card-kit

quickstart: $(VENV)/.installed
	$(BIN)/qarl train quickstart

setup: $(VENV)/.installed-dev

# These hide any GPU, so that they check the same things on every machine. `make test-gpu` checks the card.
test test-slow test-emulated test-ranks test-verl test-vllm: export CUDA_VISIBLE_DEVICES :=

test: setup
	$(PYTEST) -m "not slow"
	$(INTERPRETED) -m "not slow" tests/kernels tests/cuda

test-slow: setup
	$(PYTEST) -m slow --ignore tests/ranks --ignore tests/integration
	$(INTERPRETED) -m "not real_model" tests/test_exactness.py tests/cuda/test_steps.py
	$(INTERPRETED) -m slow tests/kernels

# The kernel suite on NEON under qemu, and on the x86 sets (all but AVX2 through SIMDe) under AddressSanitizer.
# It needs x86-64 Linux and: apt install g++-aarch64-linux-gnu qemu-user libsimde-dev
test-emulated: setup
	QARL_EMULATE="neon avx512 avx512vnni avxvnni avx2" $(BIN)/pytest -q $(KERNEL_SUITE) -k "neon or avx"

test-gpu: setup
	QARL_KERNELS=triton $(BIN)/pytest -q $(KERNEL_SUITE) tests/cuda
	$(BIN)/pytest -q -m gpu tests/ranks

test-integration: test-ranks test-verl test-vllm

test-ranks: setup
	$(BIN)/pytest -q tests/ranks

# verl pins an older transformers, so it gets an environment of its own. It needs Python 3.11 or 3.12.
test-verl:
	$(MAKE) VENV=$(VERL_VENV) $(VERL_VENV)/.installed-verl
	$(VERL_VENV)/bin/pytest -q tests/integration/test_verl.py

# The first time, this builds vLLM for the CPU from its source, which takes about half an hour. See docs/gpu.md.
test-vllm: $(VLLM_VENV)/.built
	$(MAKE) VENV=$(VLLM_VENV) $(VLLM_VENV)/.installed-vllm
	$(VLLM_VENV)/bin/pytest -q -s tests/integration/test_vllm.py tests/integration/test_vllm_loader.py $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

generated: setup
	$(BIN)/python docs/make_settings.py
	$(BIN)/python docs/make_signatures.py

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks.peers.prepare
	$(BIN)/python -m benchmarks.run $(ARGS)

# What benchmarks/card.sh needs beyond torch, Triton and transformers, for Python 3.12 on x86-64. See docs/gpu.md.
card-kit:
	rm -rf build/card
	$(PYTHON) -m pip install --quiet --no-warn-conflicts --no-compile --target build/card --only-binary :all: --python-version 3.12 \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 $(CARD_KIT)
	@du -sh build/card

$(VENV)/.installed: $(NATIVE) | $(BIN)/pip
	$(call install,.)

$(VENV)/.installed-dev: $(NATIVE) | $(BIN)/pip
	$(call install,.[dev])

$(VENV)/.installed-verl: $(NATIVE) | $(BIN)/pip
	$(call install,.,"$(VERL)" hypothesis pytest)

$(VENV)/.installed-vllm: $(NATIVE) | $(BIN)/pip
	$(call install,.,hypothesis pytest)

$(VLLM_VENV)/.built: tests/integration/build_vllm.sh
	sh $< $(VLLM_VENV) && touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
		|| { echo "qarl needs Python 3.11 or later. Install it, or name it: make PYTHON=python3.12" >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null \
		|| { echo "qarl needs Python's venv module. On Debian or Ubuntu: apt install python3-venv" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

define install
	@command -v $(firstword $(CXX)) >/dev/null \
		|| { echo "qarl needs a C++20 compiler. Install one: apt install g++, or on macOS xcode-select --install" >&2; exit 1; }
	@$(BIN)/python -c 'import os, sys, sysconfig; sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' \
		|| { echo "qarl needs Python's headers. On Debian or Ubuntu: apt install python3-dev" >&2; exit 1; }
	@echo "Installing qarl and compiling its kernels. The first time, this takes a few minutes."
	$(BIN)/pip install --quiet "$(TORCH)" --editable "$(1)" $(2)
	@touch $(VENV)/.installed $@
endef

# Every target sets up what it needs. docs/development.rst describes them.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

# PyTorch's CUDA build cannot share an environment with its CPU build, which .venv has.
CUDA_VENV := build/cuda-venv
CUDA_PYTHON := $(CUDA_VENV)/bin/python

NATIVE := $(wildcard vmmem/native/*/*.[ch]*) vmmem/native/exports.map vmmem/native/layers.txt CMakeLists.txt
C_SOURCES := $(shell find vmmem tests examples benchmarks -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu')

# Only the files that hold CUDA tests are collected, because the others import more packages.
GPU_TESTS = -m 'cuda and not sim' tests/cuda tests/torch_cuda \
	$(shell grep -rl --include='test_*.py' --exclude-dir='*cuda' 'mark\.cuda' tests)

# .venv holds one build of vmmem at a time, and a recipe begins by asking for the one that it needs.
# A prerequisite would not do: make considers it once, so `make build test bench` would not switch back.
USE_RELEASE = @$(MAKE) --no-print-directory --silent $(VENV)/built-with-assertions-OFF
USE_ASSERTIONS = @$(MAKE) --no-print-directory --silent $(VENV)/built-with-assertions-ON
# Arguments: a dependency group, and ON or OFF for assertions.
USE_CUDA_VENV = @$(MAKE) --no-print-directory --silent VENV=$(CUDA_VENV) \
	$(CUDA_VENV)/has-$(1) $(CUDA_VENV)/built-with-assertions-$(2)

.PHONY: demo test test-peers test-sanitizers test-toolchains test-numpy test-preloaded test-wheel
.PHONY: soak fuzz test-gpu cuda-venv test-torch-cuda bench-torch-cuda
.PHONY: cuda-sim build lint format docs bench bench-hosts bench-programs bench-plan bench-gpu clean
.PHONY: bench-executor bench-recording
.DELETE_ON_ERROR:
.NOTPARALLEL:

demo:
	$(USE_RELEASE)
	$(BIN)/python examples/gpt2.py

build:
	$(USE_RELEASE)

test: $(VENV)/has-test
	$(USE_ASSERTIONS)
	$(PYTEST)

test-peers: $(VENV)/has-test $(VENV)/has-peers
	$(USE_ASSERTIONS)
	$(PYTEST) -m peers

cuda-venv:
	$(call USE_CUDA_VENV,torch-cuda,ON)

test-torch-cuda:
	$(call USE_CUDA_VENV,torch-cuda,ON)
	$(CUDA_PYTHON) -m pytest --numprocesses auto --maxprocesses 4 tests/torch_cuda $(ARGS)

test-sanitizers: $(VENV)/has-test
	$(USE_ASSERTIONS)
	$(PYTEST) -m sanitizers
	$(BIN)/python tests/run_elsewhere.py asan

test-toolchains: $(VENV)/has-test
	$(USE_ASSERTIONS)
	$(PYTEST) --dist worksteal -m toolchains

test-numpy: $(VENV)/has-test
	$(USE_ASSERTIONS)
	$(BIN)/python tests/compare_outcomes.py numpy

test-preloaded: $(VENV)/has-test
	$(USE_ASSERTIONS)
	$(BIN)/python tests/compare_outcomes.py preloaded $(ARGS)

test-wheel: $(VENV)/has-pip
	$(BIN)/python tests/run_elsewhere.py wheel $(ARGS)

soak: $(VENV)/has-test
	$(USE_ASSERTIONS)
	mkdir -p build
	cd tests && ../$(BIN)/python -c 'import support; support.compile_c("stress.c", "../build/stress")'
	build/stress soak 100000000

FUZZ_SECONDS ?= 120
FUZZ_TARGETS ?= dtype device dlpack csv safetensors index
fuzz: $(VENV)/has-fuzz $(VENV)/has-test
	$(USE_ASSERTIONS)
	for target in $(FUZZ_TARGETS); do \
		mkdir -p build/fuzz/$$target && \
		PYTHONPATH=tests $(BIN)/python tests/fuzz/fuzz_targets.py $$target build/fuzz/$$target -max_len=40 \
			-max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/fuzz/ || exit; \
	done

cuda-sim: $(VENV)/has-cuda
	$(BIN)/python tests/simulator.py

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)

format: $(VENV)/has-lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(C_SOURCES)

docs: cuda-sim $(VENV)/has-docs
	$(USE_ASSERTIONS)
	$(BIN)/sphinx-build -q -E -W --keep-going -b html docs build/docs/html
	LD_LIBRARY_PATH=$(CURDIR)/build/cuda-sim:$$LD_LIBRARY_PATH \
		$(BIN)/sphinx-build -E -W --keep-going -b doctest docs build/docs/doctest

bench: $(VENV)/has-bench
	$(USE_RELEASE)
	@test -n "$$MIMALLOC" || test -d build/mimalloc || ! command -v micromamba >/dev/null || \
		micromamba create --quiet --yes --prefix $(CURDIR)/build/mimalloc --channel conda-forge 'mimalloc=3'
	$(BIN)/python benchmarks/bench.py $(ARGS)

bench-hosts: $(VENV)/has-bench
	$(USE_RELEASE)
	$(BIN)/python benchmarks/bench_hosts.py $(ARGS)

bench-executor: $(VENV)/has-bench
	$(USE_RELEASE)
	$(BIN)/python benchmarks/bench_executor.py $(ARGS)

bench-recording: $(VENV)/has-bench
	$(USE_RELEASE)
	$(BIN)/python benchmarks/bench_recording.py $(ARGS)

bench-programs: $(VENV)/has-programs
	$(USE_RELEASE)
	$(BIN)/python benchmarks/bench_whole_programs.py $(ARGS)

bench-plan: $(VENV)/has-bench-plan
	$(USE_RELEASE)
	$(BIN)/python benchmarks/bench_plan.py $(ARGS)

bench-torch-cuda:
	$(call USE_CUDA_VENV,torch-cuda,OFF)
	PYTHONPATH=tests $(CUDA_PYTHON) benchmarks/bench_torch_cuda.py $(ARGS)

clean:
	rm -rf $(VENV) build

ifeq ($(filter-out 0,$(OFFLINE)),)

export PATH := $(CURDIR)/$(BIN):$(PATH)
# Tests start hundreds of processes, and each would otherwise compile the modules that it imports.
unexport PYTHONDONTWRITEBYTECODE

test-gpu:
	$(call USE_CUDA_VENV,on-gpu,ON)
	PATH=$(CURDIR)/$(CUDA_VENV)/bin:$$PATH VMMEM_TEST_GPU=1 $(CUDA_PYTHON) -m pytest $(GPU_TESTS) $(ARGS)

bench-gpu:
	$(call USE_CUDA_VENV,on-gpu,OFF)
	$(CUDA_PYTHON) benchmarks/bench_gpu.py $(ARGS)

else # With OFFLINE=1 there is no .venv: $(PYTHON) runs with the packages that it already has.

ifneq ($(filter-out test-gpu bench-gpu clean,$(or $(MAKECMDGOALS),demo)),)
$(error OFFLINE=1 works only with test-gpu and bench-gpu; the other targets download packages)
endif

test-gpu:
	$(PYTHON) -B tests/run_offline.py test $(GPU_TESTS) $(ARGS)

bench-gpu:
	$(PYTHON) -B tests/run_offline.py bench $(ARGS)

endif

# Dependency groups need pip 25.1.
$(VENV)/has-pip:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install 'pip>=25.1'
	touch $@

# An editable install lists the Python files, so a new one also needs a reinstall. They are compiled
# here, because a __pycache__ that appeared later would look like a new file.
$(VENV)/built-with-assertions-%: $(VENV)/has-pip pyproject.toml $(NATIVE) \
		$(shell find vmmem -type d ! -name __pycache__)
	@echo "Building vmmem, with assertions $*"
	rm -f $(VENV)/built-with-assertions-*
	VMMEM_ASSERTIONS=$* $(PIP) install --editable .
	$(BIN)/python -m compileall -q vmmem
	touch $@

# The tests import few of the modules in these large groups, so compiling them all wastes minutes.
$(VENV)/has-peers $(VENV)/has-torch-cuda $(VENV)/has-on-gpu: INSTALL_OPTIONS := --no-compile

$(VENV)/has-%: $(VENV)/has-pip pyproject.toml
	$(PIP) install $(INSTALL_OPTIONS) --group $*
	touch $@

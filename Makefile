# Every target sets up what it needs, in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4
export PATH := $(CURDIR)/$(BIN):$(PATH)

NATIVE := $(wildcard vmmem/native/*/*.[ch]*) vmmem/native/exports.map vmmem/native/layers.txt CMakeLists.txt
C_SOURCES := $(shell find vmmem tests examples benchmarks -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu')

.PHONY: demo test test-peers test-sanitizers test-numpy test-wheel soak fuzz test-gpu cuda-sim
.PHONY: build lint format docs bench bench-hosts bench-plan bench-gpu clean
.DELETE_ON_ERROR:

demo: build
	$(BIN)/python examples/gpt2.py

test: build $(VENV)/has-test
	$(PYTEST)

test-peers: build $(VENV)/has-test $(VENV)/has-peers
	$(PYTEST) -m peers

test-sanitizers: build $(VENV)/has-test
	$(PYTEST) -m sanitizers
	$(BIN)/python tests/run_elsewhere.py asan

test-numpy: build $(VENV)/has-test
	$(BIN)/python tests/run_elsewhere.py numpy

test-wheel: build $(VENV)/has-test
	$(BIN)/python tests/run_elsewhere.py wheel

soak: build $(VENV)/has-test
	mkdir -p build
	cd tests && ../$(BIN)/python -c 'import support; support.compile_c("stress.c", "../build/stress")'
	build/stress soak 100000000

FUZZ_SECONDS ?= 120
fuzz: build $(VENV)/has-fuzz
	for target in dtype device dlpack csv; do \
		mkdir -p build/fuzz/$$target && \
		PYTHONPATH=tests $(BIN)/python tests/fuzz/fuzz_targets.py $$target build/fuzz/$$target -max_len=40 \
			-max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/fuzz/ || exit; \
	done

test-gpu: build $(VENV)/has-test $(VENV)/has-gpu $(VENV)/has-hosts
	VMMEM_TEST_GPU=1 $(BIN)/python -m pytest -m 'cuda and not sim'

cuda-sim: $(VENV)/has-cuda
	$(BIN)/python tests/simulator.py

lint: build $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)

format: $(VENV)/has-lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(C_SOURCES)

docs: build cuda-sim $(VENV)/has-docs
	$(BIN)/sphinx-build -q -E -W --keep-going -b html docs build/docs/html
	LD_LIBRARY_PATH=$(CURDIR)/build/cuda-sim:$$LD_LIBRARY_PATH \
		$(BIN)/sphinx-build -E -W --keep-going -b doctest docs build/docs/doctest

bench: build $(VENV)/has-bench
	@test -n "$$MIMALLOC" || test -d build/mimalloc || ! command -v micromamba >/dev/null || \
		micromamba create --quiet --yes --prefix $(CURDIR)/build/mimalloc --channel conda-forge 'mimalloc=3'
	$(BIN)/python benchmarks/bench.py $(ARGS)

bench-hosts: build $(VENV)/has-bench
	$(BIN)/python benchmarks/bench_hosts.py $(ARGS)

bench-plan: build
	$(BIN)/python benchmarks/bench_plan.py $(ARGS)

bench-gpu: build $(VENV)/has-cuda
	$(BIN)/python benchmarks/bench_gpu.py

build: $(VENV)/has-vmmem

clean:
	rm -rf $(VENV) build

# Dependency groups need pip 25.1.
$(VENV)/has-pip:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install 'pip>=25.1'
	touch $@

# An editable install lists the Python files, so a new one also needs a reinstall.
$(VENV)/has-vmmem: $(VENV)/has-pip pyproject.toml $(NATIVE) $(shell find vmmem -type d ! -name __pycache__)
	$(PIP) install --editable .
	touch $@

$(VENV)/has-%: $(VENV)/has-pip pyproject.toml
	$(PIP) install --group $*
	touch $@

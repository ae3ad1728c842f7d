# Run these in the environment that ortops is installed in; .venv is used where it exists.
export PATH := $(CURDIR)/.venv/bin:$(PATH)
PYTHON ?= python3
JOBS ?= auto
ORT_INCLUDE ?= build/ort-header/include/onnxruntime/core/session
NATIVE = $(shell find ortops_src tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-gpu sanitize memcheck racecheck bench build lint format abi

demo:
	$(PYTHON) examples/demo.py
	$(PYTHON) examples/generate.py

test:
	$(PYTHON) -m pytest -q -n $(JOBS) --maxprocesses 12 $(ARGS)

test-gpu:
	$(MAKE) test ARGS="--require-gpu $(ARGS)"

# No host backtraces: they are the suspected cause of memcheck running out of GPU memory on these tests.
SANITIZER = compute-sanitizer --error-exitcode 1 --target-processes all --show-backtrace device
FAMILIES ?= norm matmul fused_linear softmax alibi attention attention_properties attention_sm90 tokens eagle \
	cached_attention speculative_ops sampling quantize quant_linear norm_grad matmul_grad softmax_grad attention_grad
KERNEL_TESTS = $(PYTHON) -m pytest -q -n $(JOBS) --maxprocesses 12 --require-gpu -m gpu $(FAMILIES:%=tests/test_%.py)
# The tests that call kernels eagerly, without the large cases, whose kernels also run small.
SMALL = (eager or boundary or unaligned or wrong or fault or garbage) and not (required_self or required_cross)
sanitize: memcheck racecheck

# Without torch's caching allocator, an access past a tensor's end is also past its allocation's.
memcheck:
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZER) --tool memcheck --report-api-errors no $(KERNEL_TESTS) -k "$(SMALL)"

# Covers each kernel of ours that has shared memory. docs/development.md says what it skips, and why.
PRODUCTS = test_matmul or test_fused_linear or (test_row_count and linear)
racecheck:
	$(SANITIZER) --tool racecheck --kernel-name kns=ortops $(KERNEL_TESTS) \
		-k "(not ($(PRODUCTS)) or float32 or few_rows) and not (generic and many_tiles or every_tile or far_past) and $(SMALL)"

bench:
	$(PYTHON) -m benchmarks $(ARGS)

# An editable install that recompiles only what changed.
build:
	$(PYTHON) -m pip install --no-build-isolation --no-deps --config-settings build-dir=build/editable --editable .

# mypy needs export/ where it is installed, inside ortops/.
lint:
	ruff check .
	ruff format --check .
	@clang-format --dry-run --Werror $(NATIVE)
	rm -rf build/typed && mkdir -p build/typed && cp -r ortops build/typed && cp -r export build/typed/ortops
	cd build/typed && mypy --config-file ../../pyproject.toml --cache-dir ../mypy ortops ../../tools ../../examples

format:
	ruff check --fix-only .
	ruff format .
	@clang-format -i $(NATIVE)

abi: $(ORT_INCLUDE)/onnxruntime_c_api.h
	$(CXX) -std=c++20 -fsyntax-only -Wno-ignored-attributes -Iortops_src -isystem $(ORT_INCLUDE) tests/abi/check.cc
	@echo "ort/abi.h agrees with $<"

build/ort-header/%:
	micromamba create -q -y -p $(CURDIR)/build/ort-header -c conda-forge --no-deps 'onnxruntime-cpp=1.20.1=*cpu'

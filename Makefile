# Each target first makes .venv and installs the checkout there, if anything has changed.
# With SETUP= it runs in the environment as it is.
SETUP ?= build
ifneq ($(SETUP),)
export PATH := $(CURDIR)/.venv/bin:$(PATH)
endif
PYTHON ?= python3
RUN = $(if $(SETUP),.venv/bin/python,$(PYTHON))
JOBS ?= auto
ORT_INCLUDE ?= build/ort-header/include/onnxruntime/core/session
NATIVE = $(shell find ortops_src tests examples -name '*.[ch]' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-gpu plans native asan asan-build sanitize memcheck racecheck initcheck bench build docs lint format abi

demo test plans native asan asan-build memcheck racecheck initcheck bench docs lint format: $(SETUP)

# REQUIREMENTS has further ones for pip, such as torch==2.13.0.
build:
	@$(PYTHON) tools/install.py $(REQUIREMENTS)

demo:
	$(RUN) examples/demo.py
	$(RUN) examples/generate.py

test:
	$(RUN) -m pytest -q -n $(JOBS) --maxprocesses 12 --dist worksteal $(ARGS)

test-gpu:
	$(MAKE) test ARGS="--require-gpu $(ARGS)"

# The launch plans, on simulated GPUs. ORTOPS_BUILD_FOLDER names a build other than build/editable.
plans:
	$(RUN) -m tests.plans $(ARGS)

native: $(ORT_INCLUDE)/onnxruntime_c_api.h
	ORT_INCLUDE=$(ORT_INCLUDE) $(RUN) -m pytest -q tests/runtime/native.py $(ARGS)

# The CPU kernels under ASan and UBSan. -S keeps an editable install from taking the place of their build.
ASAN = -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS -Og -g1
asan-build:
	ORTOPS_CUDA=OFF $(RUN) -m pip install --quiet --no-deps --upgrade --target build/asan/site \
		-C build-dir=build/asan -C cmake.build-type=Debug -C cmake.define.CMAKE_CXX_FLAGS_DEBUG="$(ASAN)" -C install.strip=false .
asan: asan-build
	PYTHONPATH=build/asan/site:$$($(RUN) -c 'import site; print(*site.getsitepackages(), sep=":")') \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(RUN) -S -m tests.support.nodes cpu $(ARGS)

# A process for each op. OPS="Softmax Linear" picks some.
OPS ?= $$($(RUN) -c 'from ortops import _C; print(*_C.OPS)')
sanitize: memcheck racecheck initcheck
memcheck: CHECKS = --report-api-errors no
racecheck: CHECKS = --kernel-name kns=ortops
initcheck: CHECKS = --check-api-memory-access no
racecheck initcheck: NODES = --own-gemms
memcheck racecheck initcheck:
	echo $(OPS) | OMP_NUM_THREADS=1 xargs -n 1 -P $$(nproc) compute-sanitizer --tool $@ $(CHECKS) \
		--error-exitcode 1 --show-backtrace device $(RUN) -m tests.support.nodes $(NODES) $(ARGS) cuda

bench:
	$(RUN) -m benchmarks $(ARGS)

docs:
	$(RUN) tools/op_reference.py
	$(RUN) tools/speed_chart.py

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
	$(CXX) -std=c++20 -fsyntax-only -Wno-ignored-attributes -Iortops_src -isystem $(ORT_INCLUDE) tests/runtime/abi.cc
	@echo "ort/abi.h agrees with $<"

build/ort-header/%:
	micromamba create -q -y -p $(CURDIR)/build/ort-header -c conda-forge --no-deps 'onnxruntime-cpp=1.24.2=*cpu'

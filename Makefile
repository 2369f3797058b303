# Short names for the common tasks. docs/building.md describes them and these variables.
PRESET ?= release
JOBS ?= $(shell nproc)
PREFIX ?= /usr/local
CMAKE_ARGS ?=
TARGETS ?=
ARGS ?=
FUZZERS ?= files operator request wire
FUZZ_SECONDS ?= 600

BUILD := $(if $(filter release,$(PRESET)),build,build-$(PRESET))
export JOBS
# Compilers run about a tenth faster on huge pages. The tests keep the system's default.
HUGE_PAGES := GLIBC_TUNABLES=glibc.malloc.hugetlb=1

# What a preset needs of setup.sh besides the usual groups.
GROUPS_asan := sanitize
GROUPS_tsan := sanitize
GROUPS_current-grpc := current-grpc

# $(call compile,GROUPS FOR setup.sh,CMAKE FLAGS)
define compile
@scripts/setup.sh $(1) $(GROUPS_$(PRESET))
cmake --preset $(PRESET) --log-level=NOTICE $(2) $(CMAKE_ARGS)
@$(HUGE_PAGES) cmake --build $(BUILD) --parallel $(JOBS) $(if $(TARGETS),--target $(TARGETS))
endef

.PHONY: build build-tests serve demo test test-large lint format install package package-e2e clean
.PHONY: build-sanitize sanitize fuzz hardware-table
.NOTPARALLEL:

build:
	$(call compile,build,-DKERNELSERVE_TESTS=OFF)

build-tests:
	$(call compile,build test package)

serve: build
	$(BUILD)/bin/kernelserve serve $(ARGS)

# A first build goes in batches, which is faster from cold.
demo: TARGETS = demo-programs
demo:
	$(call compile,build,-DKERNELSERVE_TESTS=OFF $(if $(shell scripts/list-gpus.sh),,-DKERNELSERVE_CUDA=OFF) \
	  $(if $(wildcard /dev/kfd),,-DKERNELSERVE_HIP=OFF) $(if $(wildcard $(BUILD)),,-DKERNELSERVE_UNITY=ON))
	@scripts/demo.sh $(BUILD)

test: build-tests
	ctest --preset $(PRESET) --parallel $(JOBS) $(ARGS)

test-large: build-tests
	KERNELSERVE_TEST_LARGE=1 ctest --preset $(PRESET) --tests-regex '^Large' $(ARGS)
	$(BUILD)/bin/kernelserve selftest --tier large --verbose

TSAN_TESTS := engine_test rpc_test
ASAN_TESTS := $(TSAN_TESTS) kernelserve-client-test

build-sanitize:
	@$(MAKE) --no-print-directory build-tests PRESET=tsan TARGETS="$(TSAN_TESTS)" \
	  CMAKE_ARGS=-DKERNELSERVE_OPERATORS=OFF
	@$(MAKE) --no-print-directory build-tests PRESET=asan TARGETS="$(ASAN_TESTS) fuzzers"

# Each program runs whole, since a sanitizer takes longer to start than most tests take.
sanitize: build-sanitize
	printf '%s\n' $(TSAN_TESTS:%=build-tsan/bin/%) $(ASAN_TESTS:%=build-asan/bin/%) | \
	  xargs -t -P $(JOBS) -I PROGRAM timeout 900 PROGRAM --gtest_brief=1
	ctest --preset asan --parallel $(JOBS) --tests-regex '^Fuzzer\.'

fuzz:
	@$(MAKE) --no-print-directory build-tests PRESET=asan TARGETS=fuzzers
	printf '%s\n' $(FUZZERS) | xargs -P $(JOBS) -I NAME \
	  scripts/fuzz.sh build-asan NAME -max_total_time=$(FUZZ_SECONDS) $(ARGS)

hardware-table:
	$(call compile,build test hip)
	cmake --build $(BUILD) --target hardware-table

lint:
	@scripts/setup.sh build test lint
	@$(HUGE_PAGES) scripts/lint.sh $(ARGS)

format:
	@scripts/setup.sh lint
	@scripts/lint.sh --format

install: build
	cmake --install $(BUILD) --prefix "$(PREFIX)"

package: build
	@scripts/setup.sh package
	scripts/package.sh $(BUILD) dist

package-e2e: build-tests
	scripts/package.sh --e2e $(BUILD) dist

clean:
	rm -rf $(BUILD) dist

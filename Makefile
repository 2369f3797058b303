# Short names for the common tasks. docs/building.md describes them and these variables.
PRESET ?= release
JOBS ?= $(shell nproc)
PREFIX ?= /usr/local
CMAKE_ARGS ?=
ARGS ?=

BUILD := $(if $(filter release,$(PRESET)),build,build-$(PRESET))
export JOBS

# $(call compile,GROUPS FOR setup.sh,CMAKE FLAGS)
define compile
@scripts/setup.sh $(1)
cmake --preset $(PRESET) --log-level=NOTICE $(2) $(CMAKE_ARGS)
cmake --build $(BUILD) --parallel $(JOBS)
endef

.PHONY: build build-tests serve demo test test-large lint format install package package-e2e clean
.NOTPARALLEL:

build:
	$(call compile,build,-DKERNELSERVE_TESTS=OFF)

build-tests:
	$(call compile,build test package)

serve: build
	$(BUILD)/bin/kernelserve serve $(ARGS)

demo:
	$(call compile,build,-DKERNELSERVE_TESTS=OFF $(if $(shell scripts/list-gpus.sh),,-DKERNELSERVE_CUDA=OFF))
	@scripts/demo.sh $(BUILD)

test: build-tests
	ctest --preset $(PRESET) --parallel $(JOBS) $(ARGS)

test-large: build-tests
	KERNELSERVE_TEST_LARGE=1 ctest --preset $(PRESET) --tests-regex '^Large' $(ARGS)
	$(BUILD)/bin/kernelserve selftest --tier large --verbose

lint:
	@scripts/setup.sh build test lint
	@scripts/lint.sh $(ARGS)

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

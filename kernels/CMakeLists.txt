# The operators, their kernels and the harness. Builds alone, with no gRPC, Protobuf or Abseil:
#   cmake -S kernels -B build-kernels -G Ninja
cmake_minimum_required(VERSION 3.25)
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(kernelserve_kernels LANGUAGES CXX)
  include(../cmake/Settings.cmake)
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(OpenBLAS IMPORTED_TARGET openblas)
if(NOT OpenBLAS_FOUND)
  message(FATAL_ERROR "OpenBLAS is missing. Install libopenblas-dev (Debian and Ubuntu) or openblas "
    "(conda-forge), or name its prefix in CMAKE_PREFIX_PATH.")
endif()
if(SKBUILD)
  # The kernels set OpenBLAS to one thread, which must not reach a NumPy or PyTorch that uses it too.
  find_library(OPENBLAS_ARCHIVE libopenblas.a HINTS ${OpenBLAS_LIBRARY_DIRS} REQUIRED)
  set_target_properties(PkgConfig::OpenBLAS PROPERTIES INTERFACE_LINK_LIBRARIES ${OPENBLAS_ARCHIVE}
    INTERFACE_LINK_OPTIONS LINKER:--exclude-libs,ALL)
endif()

# The value types that the kernels, the server and the client share.
add_library(kernelserve_types SHARED
  core/attrs.cc core/convert.cc core/dtype.cc core/status.cc core/tensor.cc)
target_include_directories(kernelserve_types PRIVATE ${KERNELSERVE_ROOT})
target_include_directories(kernelserve_types PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/core/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(kernelserve_types PUBLIC cxx_std_20)

# Sources are globbed and register themselves, so that a new operator is one new folder. The
# libraries are shared, so that the linker keeps those registrations. The paths are relative, so that
# no pattern can match the folder that the checkout is in.
set(glob RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS)
file(GLOB_RECURSE host_sources ${glob} lib/*.cc ops/*.cc plugin/*.cc harness/*.cc)
list(FILTER host_sources EXCLUDE REGEX "^harness/main/|/onednn_module")
option(KERNELSERVE_OPERATORS "Build the operators; the engine's and RPC tests bring their own" ON)
if(NOT KERNELSERVE_OPERATORS)
  list(FILTER host_sources EXCLUDE REGEX "^(lib|ops)/")
endif()
# What only the selftest needs: the harness, and each operator's cases and reference.
set(test_only "^harness/|/testing/|[/_](cases|reference)[^/]*$")
set(harness_sources ${host_sources})
list(FILTER harness_sources INCLUDE REGEX ${test_only})
list(FILTER host_sources EXCLUDE REGEX ${test_only})

file(GLOB backend_sources CONFIGURE_DEPENDS backends/*.cc backends/cpu/*.cc)
add_library(kernelserve_kernels SHARED
  core/attr_coercion.cc core/op.cc core/registry.cc core/rows.cc core/shape_checks.cc
  ${backend_sources} ${host_sources})
target_include_directories(kernelserve_kernels PUBLIC ${KERNELSERVE_ROOT})
target_link_libraries(kernelserve_kernels
  PUBLIC kernelserve_types Threads::Threads
  PRIVATE PkgConfig::OpenBLAS ${CMAKE_DL_LIBS})

# The vectorised sources; see core/wide.h. Only GCC makes wide copies, so only it pays for compiling
# most of them apart.
set(vectorised core/convert.cc lib/cpu/few_rows.cc lib/cpu/row_math.cc)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND vectorised lib/reduce/cpu.cc ops/elementwise/cpu.cc ops/gemm/cpu.cc ops/kda/backward.cc)
endif()
set(flags -O3 -fopenmp-simd -fno-math-errno -fno-trapping-math
  $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
set_source_files_properties(${vectorised} PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "${flags}")
# Its long f32 sums keep to the accuracy rule by rounding as the plain recurrence does.
set_property(SOURCE ops/kda/backward.cc APPEND PROPERTY COMPILE_OPTIONS -ffp-contract=off)

if(NOT SKBUILD)
  find_package(nlohmann_json REQUIRED)
  add_library(kernelserve_harness SHARED ${harness_sources})
  target_link_libraries(kernelserve_harness
    PUBLIC kernelserve_kernels PRIVATE nlohmann_json::nlohmann_json)
  add_executable(kernelserve-selftest harness/main/main.cc)
  target_link_libraries(kernelserve-selftest PRIVATE kernelserve_harness)
endif()

# The sources that every GPU back end compiles. Those of one vendor are named for it.
file(GLOB_RECURSE gpu_sources ${glob} backends/gpu/*.cu lib/*.cu ops/*.cu)
set(portable_sources ${gpu_sources})
list(FILTER portable_sources EXCLUDE REGEX "/(sm90|cublaslt)")

include(../cmake/OneDnn.cmake)
include(../cmake/Bundles.cmake)
include(../cmake/Cuda.cmake)
include(../cmake/Hip.cmake)
include(../cmake/Emulator.cmake)

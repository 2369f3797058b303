# What the asan and tsan presets need besides their flags.
#
# Among those flags, -U__SANITIZE_THREAD__ keeps Protobuf's maps laid out as its library has them.

# They build without the optimiser, which compiles several times as fast and hides no bad access.
# Arithmetic would crawl, though, and its loops have nothing to teach a fuzzer.
file(GLOB arithmetic CONFIGURE_DEPENDS
  kernels/lib/cpu/row_math.cc kernels/lib/cpu/tiled_gemm.cc kernels/core/convert.cc
  kernels/lib/cpu/few_rows.cc kernels/harness/accuracy.cc kernels/backends/compare.cc
  kernels/ops/*/cpu*.cc kernels/ops/*/reference*.cc)
if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  set_source_files_properties(${arithmetic} DIRECTORY kernels PROPERTIES
    COMPILE_OPTIONS "-O1;-fno-sanitize-coverage=trace-cmp" SKIP_PRECOMPILE_HEADERS ON)
endif()

if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=thread")
  add_library(kernelserve_sanitizer OBJECT tests/sanitizers/thread.cc)
  target_link_libraries(kernelserve_sanitizer PRIVATE PkgConfig::gRPC)
else()
  add_library(kernelserve_sanitizer OBJECT tests/sanitizers/address.cc)
  set(ignored ${KERNELSERVE_ROOT}/tests/sanitizers/ignore.txt)
  set(ignore_flags -fsanitize-ignorelist=${ignored} -fsanitize-coverage-ignorelist=${ignored})
endif()
kernelserve_compiled_targets(targets ${KERNELSERVE_ROOT})
foreach(target IN LISTS targets)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${ignore_flags}>")
  get_target_property(type ${target} TYPE)
  if(type STREQUAL "EXECUTABLE")
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:kernelserve_sanitizer>)
  endif()
endforeach()

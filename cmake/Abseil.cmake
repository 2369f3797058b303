# The parts of Abseil that the engine, the server and the client's implementation use.
find_package(absl CONFIG GLOBAL)
if(NOT absl_FOUND)
  message(FATAL_ERROR "Abseil is missing. Install libabsl-dev (Debian and Ubuntu) or libabseil "
    "(conda-forge), or name its prefix in CMAKE_PREFIX_PATH.")
endif()
add_library(kernelserve_abseil INTERFACE)
target_link_libraries(kernelserve_abseil INTERFACE
  absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::function_ref absl::hash
  absl::node_hash_map
  absl::str_format absl::strings absl::synchronization absl::time)
# These releases deprecate the only spelling of MutexLock that Debian's has.
if(absl_VERSION VERSION_GREATER_EQUAL 20250814)
  target_compile_options(kernelserve_abseil INTERFACE -Wno-deprecated-declarations)
endif()

# Parsing system headers is about a third of a cold build. Three sets of them are compiled once and
# shared. None holds a header of ours, so an edit never rebuilds them.
set(empty_source ${CMAKE_BINARY_DIR}/empty.cc)
file(CONFIGURE OUTPUT ${empty_source} CONTENT "")

if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  set(for_ccache "SHELL:-Xclang -fno-pch-timestamp")
else()
  set(for_ccache -fpch-preprocess)
  # GCC then collects its garbage less often, which takes a seventh more memory and less time.
  set(for_speed --param=ggc-min-heapsize=1048576)
endif()

# share_headers(NAME HEADERS ... TARGETS ... [OPTIONS ...] [LIBRARIES ...])
# GCC uses a precompiled header only under the options that it was made with.
function(share_headers name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HEADERS;TARGETS;OPTIONS;LIBRARIES")
  add_library(${name} OBJECT ${empty_source})
  target_precompile_headers(${name} PRIVATE ${arg_HEADERS})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
  foreach(target IN LISTS name arg_TARGETS)
    target_compile_options(${target} PRIVATE -fPIC -pthread ${for_ccache} ${for_speed} ${arg_OPTIONS})
  endforeach()
  foreach(target IN LISTS arg_TARGETS)
    target_precompile_headers(${target} REUSE_FROM ${name})
  endforeach()
endfunction()

set(standard_headers
  <algorithm> <array> <atomic> <chrono> <cmath> <condition_variable> <functional> <map> <memory>
  <mutex> <optional> <span> <sstream> <string> <thread> <variant> <vector>)

share_headers(kernelserve_pch_standard
  HEADERS ${standard_headers}
  TARGETS kernelserve_types kernelserve_kernels kernelserve_harness kernelserve_engine kernelserve_cli)

share_headers(kernelserve_pch_rpc
  HEADERS ${standard_headers} <google/protobuf/map_field.h> <google/protobuf/message.h>
          <grpcpp/generic/async_generic_service.h> <grpcpp/generic/generic_stub.h>
          <absl/container/flat_hash_map.h> <absl/container/flat_hash_set.h> <absl/strings/str_format.h>
          <absl/synchronization/mutex.h>
  TARGETS kernelserve_proto kernelserve_server kernelserve_client
  LIBRARIES protobuf::libprotobuf PkgConfig::gRPC)

if(KERNELSERVE_TESTS)
  find_package(GTest REQUIRED)
  get_property(test_programs GLOBAL PROPERTY KERNELSERVE_TEST_PROGRAMS)
  share_headers(kernelserve_pch_tests
    HEADERS ${standard_headers} <filesystem> <future> <random> <gmock/gmock.h>
    TARGETS ${test_programs} kernelserve_test_rig
    OPTIONS -O0
    LIBRARIES GTest::gmock)
endif()

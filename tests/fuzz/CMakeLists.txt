# libFuzzer comes with clang, and needs the asan preset's instrumentation. Other builds define the
# targets for clang-tidy alone.
add_library(kernelserve_fuzzer OBJECT EXCLUDE_FROM_ALL fuzzer.cc)
target_link_libraries(kernelserve_fuzzer PUBLIC kernelserve_harness)

# kernelserve_fuzzer(NAME MUTANTS LIBRARIES...): NAME_fuzzer, and a test that tries its seeds and so
# many fixed changes of them.
function(kernelserve_fuzzer name mutants)
  add_executable(${name}_fuzzer ${name}_fuzzer.cc)
  target_link_libraries(${name}_fuzzer PRIVATE kernelserve_fuzzer ${ARGN})
  if(NOT CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
    set_target_properties(${name}_fuzzer PROPERTIES EXCLUDE_FROM_ALL ON)
    return()
  endif()
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name}_fuzzer)
  add_test(NAME Fuzzer.${name} COMMAND ${KERNELSERVE_ROOT}/scripts/fuzz.sh
    --fresh ${CMAKE_BINARY_DIR} ${name} --mutants=${mutants} -runs=0)
  set_tests_properties(Fuzzer.${name} PROPERTIES TIMEOUT 600)
endfunction()

add_custom_target(fuzzers)
kernelserve_fuzzer(files 3000 kernelserve_cli)
kernelserve_fuzzer(operator 1500)
kernelserve_fuzzer(request 2000 kernelserve_server)
kernelserve_fuzzer(wire 5000 kernelserve_proto)

kernelserve_test(kernelserve-client-test kernelserve_cli kernelserve_proto)
target_compile_definitions(kernelserve-client-test PRIVATE
  KERNELSERVE_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

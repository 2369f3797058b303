kernelserve_test(kernelserve-client-test
  kernelserve_abseil kernelserve_child kernelserve_cli kernelserve_proto PkgConfig::nghttp2)
target_compile_definitions(kernelserve-client-test PRIVATE
  KERNELSERVE_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
add_dependencies(kernelserve-client-test kernelserve)

# Each measurement at a tiny size. They fail on a wrong result or a failed call, never on a time.
function(transport_test measurement)
  add_test(NAME Transport.${measurement} COMMAND kernelserve-transport ${measurement} ${ARGN})
  set_tests_properties(Transport.${measurement} PROPERTIES TIMEOUT 300)
endfunction()

transport_test(bulk --bytes 9MiB --repeats 1)
transport_test(shared --bytes 3MiB --repeats 1)
transport_test(latency --requests 10 --repeats 2)
transport_test(rate --clients 2 --seconds 0.05)
transport_test(soak --bytes 128MiB --tensor-bytes 36MiB --clients 2)
transport_test(mixed --requests 1000 --clients 4)
transport_test(replicas --requests 600 --clients 4)

kernelserve_python_test(Conformance -p no:cacheprovider -ra)

add_executable(conformance_driver driver.cc)
target_compile_options(conformance_driver PRIVATE -O0)
target_link_libraries(conformance_driver PRIVATE kernelserve_client)
set_property(TEST Python.Conformance APPEND PROPERTY
  ENVIRONMENT KERNELSERVE_CONFORMANCE_DRIVER=$<TARGET_FILE:conformance_driver>)

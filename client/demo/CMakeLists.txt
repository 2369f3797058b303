# What `make demo` runs. It links the kernels for their references alone.
add_executable(kernelserve-demo demo.cc)
target_compile_options(kernelserve-demo PRIVATE -O0)
target_link_libraries(kernelserve-demo PRIVATE kernelserve_client kernelserve_kernels)

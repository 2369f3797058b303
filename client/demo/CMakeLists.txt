# What `make demo` runs. It links the kernels for their references alone.
add_executable(kernelserve-demo demo.cc)
target_compile_options(kernelserve-demo PRIVATE -O0)
target_link_libraries(kernelserve-demo PRIVATE kernelserve_client kernelserve_harness)

# All that `make demo` builds.
add_custom_target(demo-programs)
# Off Hopper, the server runs the selftest at start-up.
add_dependencies(demo-programs kernelserve-demo kernelserve kernelserve-selftest)
foreach(target IN ITEMS kernelserve_cuda kernelserve_hip)
  if(TARGET ${target})
    add_dependencies(demo-programs ${target})
  endif()
endforeach()

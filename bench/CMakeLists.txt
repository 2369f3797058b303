find_package(nlohmann_json REQUIRED)
add_subdirectory(transport)

add_executable(kernelserve-hopper-plans hopper_plans.cc)
target_compile_options(kernelserve-hopper-plans PRIVATE -O0)
target_link_libraries(kernelserve-hopper-plans PRIVATE kernelserve_cli kernelserve_kernels)
if(TARGET kernelserve_cuda)
  add_dependencies(kernelserve-hopper-plans kernelserve_cuda)
endif()

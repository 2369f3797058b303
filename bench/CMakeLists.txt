find_package(nlohmann_json REQUIRED)
add_subdirectory(transport)

# Only compare.py and compare_cpu.py use this.
add_library(kernelserve_bench MODULE bridge.cc)
target_compile_options(kernelserve_bench PRIVATE -O0)
target_link_libraries(kernelserve_bench PRIVATE kernelserve_kernels nlohmann_json::nlohmann_json)
if(TARGET kernelserve_cuda)
  add_dependencies(kernelserve_bench kernelserve_cuda)
endif()

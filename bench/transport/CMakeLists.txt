# The libraries do the work that is timed, so only the baselines need the optimiser.
add_library(kernelserve_child STATIC child.cc)
target_include_directories(kernelserve_child PUBLIC ${KERNELSERVE_ROOT})
target_link_libraries(kernelserve_child PUBLIC kernelserve_types PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(kernelserve_child PRIVATE -O0)

add_executable(kernelserve-transport baselines.cc cases.cc load.cc main.cc mixed.cc speed.cc)
set_source_files_properties(cases.cc load.cc main.cc mixed.cc speed.cc
  PROPERTIES COMPILE_OPTIONS -O0)
target_link_libraries(kernelserve-transport PRIVATE
  kernelserve_child kernelserve_cli kernelserve_kernels kernelserve_proto)
add_dependencies(kernelserve-transport kernelserve)
install(TARGETS kernelserve-transport COMPONENT e2e-test EXCLUDE_FROM_ALL)

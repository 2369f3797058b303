kernelserve_test(kernelserve-e2e-test
  kernelserve_abseil kernelserve_child kernelserve_client kernelserve_harness kernelserve_proto)
add_dependencies(kernelserve-e2e-test kernelserve)

# The Python tests here find these beside the command.
add_executable(kernelserve-fake-server programs/fake_server.cc)
target_link_libraries(kernelserve-fake-server PRIVATE kernelserve_program kernelserve_test_rig)

set(plugin_header_folder ${KERNELSERVE_ROOT}/kernels/core/include)
add_library(probe_plugin MODULE programs/probe_plugin.c)
target_include_directories(probe_plugin PRIVATE ${plugin_header_folder})

if(TARGET kernelserve_cuda)
  set(fault_plugin ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libfault_plugin.so)
  add_custom_command(OUTPUT ${fault_plugin}
    COMMAND ${CMAKE_CUDA_COMPILER} -std=c++20 -arch=compute_75 -shared -Xcompiler=-fPIC
            -I${plugin_header_folder} -o ${fault_plugin}
            ${CMAKE_CURRENT_SOURCE_DIR}/programs/fault_plugin.cu
    DEPENDS programs/fault_plugin.cu ${plugin_header_folder}/kernelserve/plugin.h)
  add_custom_target(fault_plugin ALL DEPENDS ${fault_plugin})
endif()

kernelserve_python_test(Command)

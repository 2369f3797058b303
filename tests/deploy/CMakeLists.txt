# With this folder on LD_LIBRARY_PATH, the real program finds a card and its sensors.
set(stand_ins ${CMAKE_CURRENT_BINARY_DIR}/stand_ins)
add_library(stand_in_cuda MODULE stand_ins/cuda.cc)
add_library(stand_in_nvml MODULE stand_ins/nvml.cc)
target_link_libraries(stand_in_cuda PRIVATE kernelserve_kernels)
set_target_properties(stand_in_cuda PROPERTIES OUTPUT_NAME kernelserve_cuda)
set_target_properties(stand_in_nvml PROPERTIES OUTPUT_NAME nvidia-ml SUFFIX .so.1)
set_target_properties(stand_in_cuda stand_in_nvml PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${stand_ins})
# Back ends are looked for beside the path by which this library was loaded.
add_custom_command(TARGET stand_in_cuda POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE:kernelserve_kernels>
          ${stand_ins}/$<TARGET_SONAME_FILE_NAME:kernelserve_kernels>
  COMMAND ${CMAKE_COMMAND} -E create_symlink libkernelserve_cuda.so
          ${stand_ins}/libkernelserve_hip.so)

file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.py)
foreach(file IN LISTS files)
  string(REGEX REPLACE "^test_|\\.py$" "" name ${file})
  kernelserve_python_test(Deploy.${name} ${file})
endforeach()

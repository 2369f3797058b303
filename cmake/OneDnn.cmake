# The module that multiplies bf16 on the CPU. Without it, bf16 is multiplied in f32. Included from
# kernels/.
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" OR CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
  return()  # The sanitizers cannot follow the code that oneDNN generates.
endif()
# Its own CMake package would ask for OpenCL's headers.
find_path(ONEDNN_INCLUDE_DIR oneapi/dnnl/dnnl.hpp)
find_library(ONEDNN_LIBRARY dnnl)
if(NOT ONEDNN_INCLUDE_DIR OR NOT ONEDNN_LIBRARY)
  message(STATUS "The CPU will multiply bf16 in f32, since oneDNN is missing. Install libdnnl-dev "
    "(Debian and Ubuntu) or onednn (conda-forge).")
  return()
endif()

add_library(kernelserve_onednn MODULE lib/cpu/onednn_module.cc)
target_include_directories(kernelserve_onednn PRIVATE ${KERNELSERVE_ROOT})
target_include_directories(kernelserve_onednn SYSTEM PRIVATE ${ONEDNN_INCLUDE_DIR})
target_link_libraries(kernelserve_onednn PRIVATE ${ONEDNN_LIBRARY} gomp)
# PyTorch has the same inline functions, from another release of oneDNN.
set_target_properties(kernelserve_onednn PROPERTIES
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
add_dependencies(kernelserve_kernels kernelserve_onednn)

# The HIP back end: a module that OpenDevice loads at run time. Included from kernels/.
# It calls clang itself, since CMake's HIP language needs files that only AMD's packages have.
set(KERNELSERVE_HIP AUTO CACHE STRING "Build the HIP back end: ON, OFF, or AUTO (if HIP is found)")
set(KERNELSERVE_HIP_ARCHITECTURES "" CACHE STRING
  "AMD targets; empty for those of gfx90a, gfx942 and gfx950 that the toolchain knows")

# Sets `problem` to why HIP cannot be built, or to nothing.
function(find_hip problem)
  set(rocm $ENV{ROCM_PATH} /opt/rocm)
  find_path(KERNELSERVE_HIP_ROOT include/hip/hip_runtime.h HINTS ${rocm} /usr)
  set(root ${KERNELSERVE_HIP_ROOT})
  find_library(KERNELSERVE_HIP_LIBRARY amdhip64 HINTS ${root}/lib)
  find_program(KERNELSERVE_HIP_COMPILER clang++ PATHS ${root}/llvm/bin ${root}/lib/llvm/bin
    NO_DEFAULT_PATH)
  find_program(KERNELSERVE_HIP_COMPILER NAMES clang++-22 hipcc)
  find_path(KERNELSERVE_HIP_BITCODE ocml.bc PATH_SUFFIXES amdgcn/bitcode
    HINTS ${root} ${KERNELSERVE_ROOT}/.tools/lib /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE})
  if(NOT root OR NOT KERNELSERVE_HIP_LIBRARY)
    set(${problem} "there is no HIP runtime in $ROCM_PATH, /opt/rocm or /usr" PARENT_SCOPE)
  elseif(NOT KERNELSERVE_HIP_COMPILER)
    set(${problem} "there is no clang++ in ${root}/llvm/bin, and no clang++-22" PARENT_SCOPE)
  elseif(NOT KERNELSERVE_HIP_BITCODE)
    set(${problem} "rocm-device-libs is missing; set KERNELSERVE_HIP_BITCODE" PARENT_SCOPE)
  else()
    set(${problem} "" PARENT_SCOPE)
  endif()
endfunction()

set(problem "")
if(KERNELSERVE_HIP)
  find_hip(problem)
endif()
set(hip_targets ${KERNELSERVE_HIP_ARCHITECTURES})
if(KERNELSERVE_HIP AND NOT problem AND NOT hip_targets)
  foreach(version IN ITEMS 90a 942 950)
    if(EXISTS ${KERNELSERVE_HIP_BITCODE}/oclc_isa_version_${version}.bc)
      list(APPEND hip_targets gfx${version})
    endif()
  endforeach()
  if(NOT hip_targets)
    set(problem "${KERNELSERVE_HIP_BITCODE} has none of the default targets")
  endif()
endif()
if(problem AND NOT KERNELSERVE_HIP STREQUAL "AUTO")
  message(FATAL_ERROR "The AMD kernels need ROCm, and ${problem}.")
elseif(problem OR NOT KERNELSERVE_HIP)
  # A module left by an earlier configuration would still be loaded.
  file(REMOVE ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libkernelserve_hip.so)
  return()
endif()

list(JOIN hip_targets "," target_names)
message(STATUS "Building the HIP back end for ${target_names}")
list(TRANSFORM hip_targets PREPEND --offload-arch= OUTPUT_VARIABLE hip_flags)
# clang warns when shared memory keeps a kernel from the occupancy that its launch bounds allow.
list(APPEND hip_flags -x hip -std=c++20 -DNDEBUG -fPIC -Wall -Wno-pass-failed -fno-strict-aliasing
  --rocm-path=${KERNELSERVE_HIP_ROOT} --rocm-device-lib-path=${KERNELSERVE_HIP_BITCODE}
  -I${KERNELSERVE_ROOT} -I${KERNELSERVE_ROOT}/kernels/core/include)
# clang would otherwise prefer a distribution's HIP headers in /usr/include.
if(NOT KERNELSERVE_HIP_ROOT STREQUAL "/usr")
  list(APPEND hip_flags -isystem ${KERNELSERVE_HIP_ROOT}/include)
endif()
# Headers before ROCm 7 need a macro that ROCm's own compiler defines, and clang 22 no longer does.
file(STRINGS ${KERNELSERVE_HIP_ROOT}/include/hip/hip_version.h old_headers
  REGEX "define HIP_VERSION_MAJOR [456]$")
if(old_headers AND NOT KERNELSERVE_HIP_COMPILER MATCHES "hipcc$|/llvm/bin/")
  list(APPEND hip_flags -D__AMDGCN_WAVEFRONT_SIZE=64)
endif()

list(APPEND hip_flags -include kernels/backends/hip/runtime.h
  -DKS_HIP_ARCHITECTURES="${target_names}")

kernelserve_bundles(hip_bundles hip ${portable_sources} backends/hip/vendor.hip)
set(hip_objects "")
foreach(file IN LISTS hip_bundles)
  cmake_path(GET file STEM bundle)
  set(effort -O2)
  if(KERNELSERVE_QUICK_GPU_CODE AND NOT bundle STREQUAL "hip_mma")
    set(effort -O0)
  endif()
  add_custom_command(OUTPUT ${file}.o
    COMMAND ${KERNELSERVE_HIP_COMPILER} ${hip_flags} ${effort} -MD -MF ${file}.d -c ${file} -o ${file}.o
    DEPENDS ${file} DEPFILE ${file}.d COMMENT "Building the bundle ${bundle}" VERBATIM)
  list(APPEND hip_objects ${file}.o)
endforeach()

add_library(kernelserve_hip MODULE ${hip_objects})
set_target_properties(kernelserve_hip PROPERTIES LINKER_LANGUAGE CXX
  INSTALL_RPATH_USE_LINK_PATH ON KERNELSERVE_TARGETS ${target_names})
target_link_libraries(kernelserve_hip PRIVATE kernelserve_kernels ${KERNELSERVE_HIP_LIBRARY})
target_link_options(kernelserve_hip PRIVATE LINKER:--no-undefined)

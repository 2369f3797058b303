# The CUDA back end: a module that OpenDevice loads at run time. Included from kernels/.
set(KERNELSERVE_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO (if nvcc is found)")
# Machine code for Hopper; PTX that the driver compiles for every other card.
set(KERNELSERVE_CUDA_ARCHITECTURES "75-virtual;90-real" CACHE STRING "Targets of the portable kernels")
option(KERNELSERVE_PROFILING "Let profiles count the Hopper kernels' clock ticks by section" OFF)

# The Hopper sources are the files named sm90*.cu, and everything in an sm90/ folder.
set(sm90_sources ${gpu_sources})
list(FILTER sm90_sources INCLUDE REGEX "/sm90")
file(GLOB cuda_sources ${glob} backends/cuda/*.cu lib/cublaslt/*.cu ops/*/cublaslt*.cu)
list(PREPEND cuda_sources ${portable_sources})
set(sm80_sources ${portable_sources})
list(FILTER cuda_sources EXCLUDE REGEX "/mma\\.cu$")
list(FILTER sm80_sources INCLUDE REGEX "/mma\\.cu$")
# Optimised code compiles file by file, which can use every core. clang-tidy reads the bundles too, so
# they are written where CUDA is off.
if(KERNELSERVE_UNITY AND (KERNELSERVE_QUICK_GPU_CODE OR NOT KERNELSERVE_CUDA))
  foreach(family IN ITEMS cuda sm80 sm90)
    kernelserve_bundles(${family}_sources ${family} ${${family}_sources})
  endforeach()
endif()

set(oldest_nvcc 12.5)

# Sets `problem` to why CUDA cannot be built, or to nothing. This asks nvcc itself, since CMake's own
# test fails obscurely on one that is too old for the host compiler.
function(find_nvcc problem)
  if(DEFINED ENV{CUDACXX} AND NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER $ENV{CUDACXX} CACHE FILEPATH "nvcc" FORCE)
  endif()
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS $ENV{CUDA_HOME}/bin /usr/local/cuda/bin)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  set(${problem} "" PARENT_SCOPE)
  if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)")
    set(${problem} "there is no nvcc in $CUDA_HOME/bin, /usr/local/cuda/bin or $PATH" PARENT_SCOPE)
  elseif(CMAKE_MATCH_1 VERSION_LESS oldest_nvcc)
    set(${problem} "${CMAKE_CUDA_COMPILER} is release ${CMAKE_MATCH_1}" PARENT_SCOPE)
  else()
    return()
  endif()
  unset(CMAKE_CUDA_COMPILER CACHE)  # So that a toolkit installed later is found.
endfunction()

if(KERNELSERVE_CUDA)
  find_nvcc(problem)
  if(problem)
    set(problem "The GPU kernels need nvcc ${oldest_nvcc} or later, and ${problem}.")
    if(NOT KERNELSERVE_CUDA STREQUAL "AUTO")
      message(FATAL_ERROR ${problem})
    endif()
    message(NOTICE "${problem} Building for the CPU alone.")
  endif()
endif()
if(problem OR NOT KERNELSERVE_CUDA)
  # A module left by an earlier configuration would still be loaded.
  file(REMOVE ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libkernelserve_cuda.so)
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES ${KERNELSERVE_CUDA_ARCHITECTURES})
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
# Debian 12's CMake is one patch release too old to know this flag.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")

add_library(kernelserve_cuda_settings INTERFACE)
target_link_libraries(kernelserve_cuda_settings INTERFACE kernelserve_kernels ${CMAKE_DL_LIBS})
target_compile_options(kernelserve_cuda_settings INTERFACE
  --expt-relaxed-constexpr -Xfatbin=-compress-all -Xcompiler=-Wall)
set(effort -Xptxas=-warn-spills)
if(KERNELSERVE_QUICK_GPU_CODE AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  set(effort --Ofast-compile=max)
  set(CMAKE_CUDA_FLAGS_RELEASE -DNDEBUG)
endif()

add_library(kernelserve_cuda MODULE ${cuda_sources})
target_link_libraries(kernelserve_cuda PRIVATE kernelserve_cuda_settings)
target_compile_options(kernelserve_cuda PRIVATE ${effort})
# For backends/cuda/preload.cu.
target_link_options(kernelserve_cuda PRIVATE LINKER:--wrap=__cudaRegisterFunction)
list(JOIN KERNELSERVE_CUDA_ARCHITECTURES " " architectures)
target_compile_definitions(kernelserve_cuda PRIVATE KS_CUDA_ARCHITECTURES="${architectures}")

# Machine code for sm_80, and PTX for later cards, all from one pass of the front end. A card from
# Hopper on gets machine code too, if the portable kernels have it.
set(sm80_code sm_80,compute_80)
foreach(entry IN LISTS KERNELSERVE_CUDA_ARCHITECTURES)
  if(entry MATCHES "^(9[0-9]|[0-9][0-9][0-9])(-real)?$")
    string(APPEND sm80_code ,sm_${CMAKE_MATCH_1})
  endif()
endforeach()
add_library(kernelserve_sm80 OBJECT ${sm80_sources})
set_target_properties(kernelserve_sm80 PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(kernelserve_sm80 PRIVATE
  -gencode=arch=compute_80,code=[${sm80_code}] -Xptxas=-warn-spills,-warn-lmem-usage)
if(CMAKE_CXX_FLAGS MATCHES "-Werror")
  target_compile_options(kernelserve_sm80 PRIVATE -Xptxas=--warning-as-error)
endif()
target_link_libraries(kernelserve_sm80 PRIVATE kernelserve_cuda_settings)
target_link_libraries(kernelserve_cuda PRIVATE kernelserve_sm80)

if(sm90_sources)
  add_library(kernelserve_sm90 OBJECT ${sm90_sources})
  set_target_properties(kernelserve_sm90 PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(kernelserve_sm90 PRIVATE -gencode=arch=compute_90a,code=sm_90a ${effort})
  if(KERNELSERVE_PROFILING)
    target_compile_definitions(kernelserve_sm90 PRIVATE KS_PROFILING)
  endif()
  target_link_libraries(kernelserve_sm90 PRIVATE kernelserve_cuda_settings)
  target_link_libraries(kernelserve_cuda PRIVATE kernelserve_sm90)
endif()

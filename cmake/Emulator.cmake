# The emulator: a back end for tests, which compiles the portable GPU sources as C++. It is never
# installed. Included from kernels/.
set(KERNELSERVE_EMULATOR_OPS "" CACHE STRING "The folders of kernels/ops to emulate; empty for all")

# Sanitizers cannot follow its fibers.
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
  return()
endif()

set(emulated_sources ${portable_sources})
if(KERNELSERVE_EMULATOR_OPS)
  list(JOIN KERNELSERVE_EMULATOR_OPS "|" folders)
  list(FILTER emulated_sources INCLUDE REGEX "^(backends|lib|ops/(${folders}))/")
endif()

# Each is compiled through a C++ file that includes it, since a source has only one language.
set(wrappers "")
foreach(source IN LISTS emulated_sources)
  set(wrapper ${CMAKE_BINARY_DIR}/emulated/kernels/${source}.cpp)
  file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"kernels/${source}\"\n")
  list(APPEND wrappers ${wrapper})
endforeach()

add_library(kernelserve_emulator_settings INTERFACE)
target_link_libraries(kernelserve_emulator_settings INTERFACE kernelserve_kernels ${CMAKE_DL_LIBS})
target_compile_definitions(kernelserve_emulator_settings INTERFACE KS_EMULATOR)
# The fibers' switch does not keep a shadow stack.
target_compile_options(kernelserve_emulator_settings INTERFACE
  -fvisibility=hidden -fno-strict-aliasing -fcf-protection=none -Wno-unknown-pragmas)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  file(STRINGS /proc/cpuinfo has_fma REGEX " fma " LIMIT_COUNT 1)
  if(has_fma)
    target_compile_options(kernelserve_emulator_settings INTERFACE -mfma)
  endif()
endif()

set(language ${KERNELSERVE_ROOT}/kernels/backends/emulator/language.h)
add_library(kernelserve_emulated_kernels OBJECT EXCLUDE_FROM_ALL ${wrappers})
target_link_libraries(kernelserve_emulated_kernels PUBLIC kernelserve_emulator_settings)
# Device code is held to nvcc's warnings.
target_compile_options(kernelserve_emulated_kernels PRIVATE -O1 -w -fsanitize=alignment)
if(KERNELSERVE_PCH)
  target_precompile_headers(kernelserve_emulated_kernels PRIVATE
    <chrono> <map> <mutex> <thread> ${language} ${KERNELSERVE_ROOT}/kernels/core/registry.h)
  target_compile_options(kernelserve_emulated_kernels PRIVATE -fpch-preprocess)
else()
  target_compile_options(kernelserve_emulated_kernels PRIVATE "SHELL:-include ${language}")
endif()

file(GLOB emulator_sources CONFIGURE_DEPENDS backends/emulator/*.cc)
add_library(kernelserve_emulator MODULE ${emulator_sources})
target_link_libraries(kernelserve_emulator PRIVATE kernelserve_emulated_kernels)
target_link_options(kernelserve_emulator PRIVATE
  LINKER:--no-undefined LINKER:--wrap=__ubsan_handle_type_mismatch_v1)
if(NOT KERNELSERVE_TESTS)
  set_target_properties(kernelserve_emulator PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

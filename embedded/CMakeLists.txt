# The Python extension. pip builds it into a wheel, and a build with tests makes it in lib/.
if(NOT SKBUILD)
  set(Python_EXECUTABLE ${KERNELSERVE_PYTHON})
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_kernelserve NOMINSIZE NB_SUPPRESS_WARNINGS
  backend.cc launches.cc module.cc requests.cc)
target_compile_definitions(_kernelserve PRIVATE KERNELSERVE_VERSION="${PROJECT_VERSION}")
target_link_libraries(_kernelserve PRIVATE kernelserve_models)
if(NOT SKBUILD)
  return()
endif()

set(libraries kernelserve_kernels kernelserve_types)
foreach(backend kernelserve_cuda kernelserve_hip kernelserve_onednn)
  if(TARGET ${backend})
    list(APPEND libraries ${backend})
  endif()
endforeach()
set_target_properties(_kernelserve PROPERTIES INSTALL_RPATH "$ORIGIN/kernelserve.libs")
set_target_properties(${libraries} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
# The wheel carries Abseil. Its libraries find each other by an RPATH, which a RUNPATH would not do.
target_link_options(_kernelserve PRIVATE LINKER:--disable-new-dtags)
install(TARGETS _kernelserve RUNTIME_DEPENDENCY_SET abseil DESTINATION .)
install(RUNTIME_DEPENDENCY_SET abseil DESTINATION kernelserve.libs
  PRE_INCLUDE_REGEXES ^libabsl_ PRE_EXCLUDE_REGEXES .)
install(TARGETS ${libraries} DESTINATION kernelserve.libs)

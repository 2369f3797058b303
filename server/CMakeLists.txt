file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS engine/*.cc)
add_library(kernelserve_engine STATIC ${engine_sources})
target_link_libraries(kernelserve_engine PUBLIC kernelserve_kernels kernelserve_abseil ${CMAKE_DL_LIBS})

# NVTX is headers alone: it loads a profiler's library only when one is attached.
find_path(KERNELSERVE_NVTX_INCLUDE nvtx3/nvToolsExt.h
  HINTS $ENV{CUDA_HOME}/include /usr/local/cuda/include)
if(KERNELSERVE_NVTX_INCLUDE)
  set_source_files_properties(engine/schedule/nvtx_range.cc PROPERTIES
    COMPILE_DEFINITIONS KS_NVTX COMPILE_OPTIONS "-idirafter${KERNELSERVE_NVTX_INCLUDE}")
endif()

find_package(ZLIB)
if(NOT ZLIB_FOUND)
  message(FATAL_ERROR "zlib is missing. Install zlib1g-dev (Debian and Ubuntu) or zlib "
    "(conda-forge), or name its prefix in CMAKE_PREFIX_PATH.")
endif()
add_library(kernelserve_models STATIC
  models/model_folder.cc models/program_file.cc models/stored_model.cc)
# It spends its time in zlib and the engine, and compiles far sooner without the optimiser.
target_compile_options(kernelserve_models PRIVATE -O0)
target_link_libraries(kernelserve_models
  PUBLIC kernelserve_engine PRIVATE kernelserve_formats nlohmann_json::nlohmann_json ZLIB::ZLIB)

if(SKBUILD)
  return()
endif()

find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_library(CIVETWEB_LIBRARY civetweb REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(Prometheus REQUIRED IMPORTED_TARGET GLOBAL prometheus-cpp-core)

set(standard_protos standard/health.proto standard/reflection.proto)
list(TRANSFORM standard_protos PREPEND rpc/ OUTPUT_VARIABLE standard_files)
list(TRANSFORM standard_protos REPLACE "\\.proto$" ".pb.cc" OUTPUT_VARIABLE standard_sources)
list(TRANSFORM standard_protos REPLACE "\\.proto$" ".pb.h" OUTPUT_VARIABLE standard_headers)
add_custom_command(
  OUTPUT ${standard_sources} ${standard_headers}
  COMMAND protobuf::protoc -I rpc --cpp_out ${CMAKE_CURRENT_BINARY_DIR} ${standard_files}
  DEPENDS ${standard_files}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
# Only the server speaks KServe, so its messages stay out of the library that clients load.
add_custom_command(
  OUTPUT inference/inference.pb.cc inference/inference.pb.h
  COMMAND protobuf::protoc -I . --cpp_out ${CMAKE_CURRENT_BINARY_DIR} inference/inference.proto
  DEPENDS ${KERNELSERVE_ROOT}/proto/inference/inference.proto
  WORKING_DIRECTORY ${KERNELSERVE_ROOT}/proto)
add_custom_target(kernelserve_server_headers DEPENDS ${standard_headers} inference/inference.pb.h)

file(GLOB rpc_sources CONFIGURE_DEPENDS *.cc metrics/*.cc rpc/*.cc rpc/kserve/*.cc)
add_library(kernelserve_server STATIC
  ${rpc_sources} ${standard_sources} inference/inference.pb.cc)
target_include_directories(kernelserve_server SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
set_property(SOURCE metrics/gauges.cc rpc/info_methods.cc rpc/kserve/models.cc PROPERTY
  COMPILE_DEFINITIONS KERNELSERVE_VERSION="${PROJECT_VERSION}")
target_link_libraries(kernelserve_server
  PUBLIC kernelserve_models kernelserve_proto
  PRIVATE PkgConfig::Prometheus nlohmann_json::nlohmann_json OpenSSL::Crypto ${CIVETWEB_LIBRARY}
          ${CMAKE_DL_LIBS})
add_dependencies(kernelserve_server kernelserve_server_headers)

find_package(PkgConfig REQUIRED)
pkg_check_modules(nghttp2 REQUIRED IMPORTED_TARGET GLOBAL libnghttp2)
find_package(OpenSSL REQUIRED COMPONENTS SSL)

file(GLOB sources CONFIGURE_DEPENDS src/*.cc src/http2/*.cc)
add_library(kernelserve_client SHARED ${sources})
add_library(kernelserve::client ALIAS kernelserve_client)
set_target_properties(kernelserve_client PROPERTIES EXPORT_NAME client)
target_include_directories(kernelserve_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(kernelserve_client
  PUBLIC kernelserve_types
  PRIVATE kernelserve_proto kernelserve_abseil PkgConfig::nghttp2 OpenSSL::SSL)

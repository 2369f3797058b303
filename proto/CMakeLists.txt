# The protocol's messages. There are no generated stubs: both ends use gRPC's generic interface,
# which is how bulk bytes stay out of protobuf.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED GLOBAL)
endif()
find_package(PkgConfig REQUIRED)
pkg_check_modules(gRPC REQUIRED IMPORTED_TARGET GLOBAL grpc++)

file(GLOB protos CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} kernelserve/v1/*.proto)
list(TRANSFORM protos REPLACE "\\.proto$" ".pb.cc" OUTPUT_VARIABLE generated_sources)
list(TRANSFORM protos REPLACE "\\.proto$" ".pb.h" OUTPUT_VARIABLE generated_headers)
add_custom_command(
  OUTPUT ${generated_sources} ${generated_headers}
  COMMAND protobuf::protoc --experimental_allow_proto3_optional -I .
          --cpp_out ${CMAKE_CURRENT_BINARY_DIR} ${protos}
  DEPENDS ${protos}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
add_custom_target(kernelserve_proto_headers DEPENDS ${generated_headers})

add_library(kernelserve_proto SHARED ${generated_sources} wire.cc wire_channel.cc wire_convert.cc)
# Installed, this is only a file that the client loads, and asks nothing of the client's users.
target_include_directories(kernelserve_proto SYSTEM PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
target_include_directories(kernelserve_proto PUBLIC $<BUILD_INTERFACE:${KERNELSERVE_ROOT}>)
target_link_libraries(kernelserve_proto PUBLIC
  kernelserve_types $<BUILD_INTERFACE:protobuf::libprotobuf> $<BUILD_INTERFACE:PkgConfig::gRPC>)
add_dependencies(kernelserve_proto kernelserve_proto_headers)

add_library(kernelserve_client SHARED
  src/call.cc src/client.cc src/connection.cc src/credentials.cc src/endpoint.cc
  src/input_packer.cc src/link/dialer.cc src/link/hpack.cc src/link/link.cc src/link/pool.cc
  src/link/socket.cc src/placement.cc src/region.cc src/replica_set.cc src/request.cc src/resident.cc
  src/run_stream.cc src/tensor.cc src/transfer.cc src/weights.cc)
add_library(kernelserve::client ALIAS kernelserve_client)
set_target_properties(kernelserve_client PROPERTIES EXPORT_NAME client)
target_include_directories(kernelserve_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(kernelserve_client PUBLIC kernelserve_types PRIVATE kernelserve_proto)

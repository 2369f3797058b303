# The installed tree, and the package that find_package(kernelserve) reads.
include(CMakePackageConfigHelpers)

install(TARGETS kernelserve kernelserve-bench kernelserve-selftest kernelserve_harness kernelserve_kernels)
install(TARGETS kernelserve_client kernelserve_proto kernelserve_types EXPORT kernelserve)
# A plug-in needs only the header.
add_library(kernelserve_plugin INTERFACE)
target_include_directories(kernelserve_plugin INTERFACE
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(kernelserve_plugin PROPERTIES EXPORT_NAME plugin)
install(TARGETS kernelserve_plugin EXPORT kernelserve)
foreach(backend kernelserve_cuda kernelserve_hip kernelserve_onednn)
  if(TARGET ${backend})
    install(TARGETS ${backend} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endif()
endforeach()

install(DIRECTORY client/cpp/include/ kernels/core/include/ TYPE INCLUDE)
install(DIRECTORY proto/kernelserve DESTINATION ${CMAKE_INSTALL_DATADIR}/kernelserve/proto
  FILES_MATCHING PATTERN *.proto)
install(FILES CHANGELOG.md LICENSE README.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC)

# The public headers need no other package, so the exported targets are the whole configuration.
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kernelserve)
set_target_properties(kernelserve_types PROPERTIES EXPORT_NAME types)
set_target_properties(kernelserve_proto PROPERTIES EXPORT_NAME proto)
install(EXPORT kernelserve NAMESPACE kernelserve:: DESTINATION ${package_dir}
  FILE kernelserveConfig.cmake)
write_basic_package_version_file(kernelserveConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_BINARY_DIR}/kernelserveConfigVersion.cmake DESTINATION ${package_dir})

# Only on request: cmake --install build --component e2e-test
if(KERNELSERVE_TESTS)
  install(TARGETS kernelserve-e2e-test COMPONENT e2e-test EXCLUDE_FROM_ALL)
endif()

# A sanitised library loads only into a sanitised program, and its tarball is of no use.
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  return()
endif()

add_test(NAME Install.ExampleBuildsAgainstThePackageAndRuns
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package_test.sh ${CMAKE_BINARY_DIR})
add_test(NAME Install.PluginBuildsAgainstThePackageAndRuns
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/plugin_test.sh ${CMAKE_BINARY_DIR})
add_test(NAME Install.TarballRunsAnywhere
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/tarball_test.sh ${CMAKE_BINARY_DIR})
add_test(NAME Install.DemoPassesAndStopsItsServer
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/demo_test.sh ${CMAKE_BINARY_DIR})
add_test(NAME Install.PythonKernelsInstallFromGitAndFromAWheel
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/wheel_test.sh ${CMAKE_BINARY_DIR} ${KERNELSERVE_PYTHON})

# The tarball takes its libraries and their notices from Debian's packages.
if(NOT gRPC_LIBDIR MATCHES "^/usr/")
  set_tests_properties(Install.TarballRunsAnywhere PROPERTIES DISABLED ON)
endif()

get_directory_property(tests TESTS)
set_tests_properties(${tests} PROPERTIES TIMEOUT 300 WORKING_DIRECTORY ${KERNELSERVE_ROOT})
set_tests_properties(Install.PythonKernelsInstallFromGitAndFromAWheel PROPERTIES TIMEOUT 900 COST 200)

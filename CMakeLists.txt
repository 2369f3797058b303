cmake_minimum_required(VERSION 3.25)
project(kernelserve VERSION 0.1.0 LANGUAGES C CXX)
include(cmake/Settings.cmake)

option(KERNELSERVE_TESTS "Build the tests" ON)

add_subdirectory(kernels)
add_subdirectory(proto)
add_subdirectory(server)
add_subdirectory(client)
add_subdirectory(bench)

if(KERNELSERVE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

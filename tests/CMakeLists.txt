find_package(GTest REQUIRED)
include(GoogleTest)

# kernelserve_test(NAME LIBRARIES...): one program from the *.cc files of the current folder.
function(kernelserve_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cc)
  add_executable(${name} ${sources})
  target_include_directories(${name} PRIVATE ${KERNELSERVE_ROOT})
  # Test code gains nothing from the optimiser, and compiles in half the time without it.
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
  set_property(GLOBAL APPEND PROPERTY KERNELSERVE_TEST_PROGRAMS ${name})
endfunction()

# First, because it defines kernelserve_python_test.
add_subdirectory(../client/python/tests python)

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
list(TRANSFORM folders REPLACE "/CMakeLists.txt$" "")
foreach(folder IN LISTS folders)
  add_subdirectory(${folder})
endforeach()

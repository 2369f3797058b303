# Compiles several files of a target as one, so that their headers are parsed once. Private names must
# then differ between a target's files.
kernelserve_compiled_targets(targets ${KERNELSERVE_ROOT})
foreach(target IN LISTS targets)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 10)
  # GCC takes every included file for a header, whose classes should have no private types.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)

  # protoc gives the private names of all its files the same spelling, and GPU sources have bundles
  # of their own.
  get_target_property(sources ${target} SOURCES)
  get_target_property(folder ${target} BINARY_DIR)
  list(FILTER sources INCLUDE REGEX "\\.(pb\\.cc|cu)$")
  list(TRANSFORM sources PREPEND ${folder}/ REGEX "^[^/].*\\.cc$")
  get_target_property(folder ${target} SOURCE_DIR)
  list(TRANSFORM sources PREPEND ${folder}/ REGEX "^[^/]")
  set_source_files_properties(${sources} TARGET_DIRECTORY ${target}
    PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endforeach()

# An operator's files repeat private names such as kRegistered, in a namespace of its own. So every
# op.cc goes together, every cpu.cc, and so on. Other files go by folder.
foreach(target IN ITEMS kernelserve_kernels kernelserve_harness kernelserve_emulated_kernels)
  if(NOT TARGET ${target})
    continue()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${KERNELSERVE_ROOT}/kernels)
    string(REGEX REPLACE "^.*/kernels/" "" within ${source})
    if(within MATCHES "^ops/.*/([a-z_0-9]+)\\.[^/]*$")
      set(group ops_${CMAKE_MATCH_1})
    else()
      cmake_path(GET source PARENT_PATH folder)
      cmake_path(GET folder FILENAME group)
    endif()
    set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endforeach()

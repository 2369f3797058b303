# Replaces the sources of every target with batches of them. CMake's own unity builds would need
# every private name to be unique, and leave out CUDA; scripts/unity.py finds files that fit together.
find_package(Python3 REQUIRED COMPONENTS Interpreter)

# Only sources that agree in these share a batch.
set(source_properties COMPILE_DEFINITIONS COMPILE_OPTIONS LANGUAGE SKIP_PRECOMPILE_HEADERS)

function(batch_sources target)
  get_target_property(sources ${target} SOURCES)
  get_target_property(folder ${target} SOURCE_DIR)
  set(result "")
  set(groups "")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder} OUTPUT_VARIABLE path)
    # protoc gives the private names of all its files the same spelling.
    if(NOT EXISTS ${path} OR path MATCHES "\\.pb\\.cc$" OR NOT path MATCHES "\\.(cc|cu|hip)$")
      list(APPEND result ${source})
      continue()
    endif()
    set(key ${CMAKE_MATCH_1})
    foreach(property IN LISTS source_properties)
      get_property(value SOURCE ${path} TARGET_DIRECTORY ${target} PROPERTY ${property})
      string(APPEND key "|${value}")
    endforeach()
    string(MD5 group "${key}")
    list(APPEND groups ${group})
    list(APPEND sources_${group} ${path})
  endforeach()

  list(REMOVE_DUPLICATES groups)
  foreach(group IN LISTS groups)
    set(batches ${sources_${group}})
    list(POP_FRONT sources_${group} first)
    if(sources_${group})
      execute_process(
        COMMAND ${Python3_EXECUTABLE} ${KERNELSERVE_ROOT}/scripts/unity.py
                ${CMAKE_BINARY_DIR}/unity/${target} ${batches}
        OUTPUT_VARIABLE batches COMMAND_ERROR_IS_FATAL ANY)
      foreach(property IN LISTS source_properties)
        get_property(value SOURCE ${first} TARGET_DIRECTORY ${target} PROPERTY ${property})
        if(value)
          set_property(SOURCE ${batches} TARGET_DIRECTORY ${target} PROPERTY ${property} ${value})
        endif()
      endforeach()
    endif()
    list(APPEND result ${batches})
  endforeach()
  set_property(TARGET ${target} PROPERTY SOURCES ${result})
  # GCC takes every included file for a header, whose classes should have no private types.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endfunction()

kernelserve_compiled_targets(targets ${KERNELSERVE_ROOT})
foreach(target IN LISTS targets)
  batch_sources(${target})
endforeach()

# kernelserve_bundles(RESULT NAME SOURCE...) writes a few files that include the GPU sources, and sets
# RESULT to their paths. Parsing the headers takes longer than most sources' own code, and a bundle
# parses them once.
#
# Two files of one folder may define the same private name, so the n-th of each folder goes into
# bundle n. Matrix kernels, which take longest, have a bundle of their own.
function(kernelserve_bundles result name)
  set(bundles "")
  set(folders_seen "")
  foreach(source IN LISTS ARGN)
    cmake_path(GET source PARENT_PATH folder)
    if(NOT folder MATCHES "^(lib|ops)/")
      set(bundle runtime)
    elseif(source MATCHES "/mma\\.cu$")
      set(bundle mma)
    else()
      set(earlier ${folders_seen})
      list(FILTER earlier INCLUDE REGEX "^${folder}$")
      list(LENGTH earlier bundle)
      list(APPEND folders_seen ${folder})
    endif()
    list(APPEND bundles ${bundle})
    string(APPEND includes_${bundle} "#include \"kernels/${source}\"\n")
  endforeach()
  list(REMOVE_DUPLICATES bundles)

  set(files "")
  foreach(bundle IN LISTS bundles)
    set(file ${CMAKE_BINARY_DIR}/bundles/${name}_${bundle}.cu)
    file(CONFIGURE OUTPUT ${file} CONTENT "${includes_${bundle}}")
    list(APPEND files ${file})
  endforeach()
  set(${result} ${files} PARENT_SCOPE)
endfunction()

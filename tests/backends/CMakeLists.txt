if(TARGET kernelserve_emulator)
  kernelserve_test(backends_test kernelserve_kernels ${CMAKE_DL_LIBS})
  add_dependencies(backends_test kernelserve_emulator)
  # Shared memory is emulated only inside that library.
  target_sources(kernelserve_emulator PRIVATE probes/probes.cc)
  set_source_files_properties(probes/probes.cc TARGET_DIRECTORY kernelserve_emulator
    PROPERTIES COMPILE_OPTIONS -fsanitize=alignment)
endif()

if(TARGET kernelserve_emulator)
  kernelserve_test(backends_test kernelserve_harness ${CMAKE_DL_LIBS})
  add_dependencies(backends_test kernelserve_emulator)
  # Shared memory is emulated only inside that library.
  target_sources(kernelserve_emulator PRIVATE probes/probes.cc)
  set_source_files_properties(probes/probes.cc TARGET_DIRECTORY kernelserve_emulator
    PROPERTIES COMPILE_OPTIONS -fsanitize=alignment)
endif()

add_executable(hardware_table table/hardware_table.cc)
target_link_libraries(hardware_table PRIVATE kernelserve_harness)
set(page ${KERNELSERVE_ROOT}/docs/hardware.md)
add_test(NAME HardwareTable.IsCurrent COMMAND hardware_table --check ${page})
set_tests_properties(HardwareTable.IsCurrent PROPERTIES SKIP_RETURN_CODE 77)
add_custom_target(hardware-table COMMAND hardware_table --write ${page})
foreach(backend IN ITEMS cuda hip emulator)
  if(TARGET kernelserve_${backend})
    add_dependencies(hardware-table kernelserve_${backend})
  endif()
endforeach()

kernelserve_python_test(Hip test_hip.py)
if(TARGET kernelserve_hip)
  set_property(TEST Python.Hip APPEND PROPERTY ENVIRONMENT
    KERNELSERVE_HIP_TARGETS=$<TARGET_PROPERTY:kernelserve_hip,KERNELSERVE_TARGETS>)
endif()

kernelserve_test(kernels_test kernelserve_harness)
add_dependencies(kernels_test kernelserve-selftest)
foreach(backend IN ITEMS kernelserve_cuda kernelserve_emulator)
  if(TARGET ${backend})
    add_dependencies(kernels_test ${backend})
  endif()
endforeach()

kernelserve_torch_test(OperatorsMatchPyTorch)

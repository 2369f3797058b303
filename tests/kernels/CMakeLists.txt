kernelserve_test(kernels_test kernelserve_harness)
add_dependencies(kernels_test kernelserve-selftest)
if(TARGET kernelserve_cuda)
  add_dependencies(kernels_test kernelserve_cuda)
endif()

kernelserve_torch_test(OperatorsMatchPyTorch)

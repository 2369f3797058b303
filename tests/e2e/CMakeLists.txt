find_package(nlohmann_json REQUIRED)

kernelserve_test(kernelserve-e2e-test
  kernelserve_cli kernelserve_kernels kernelserve_proto nlohmann_json::nlohmann_json)
add_dependencies(kernelserve-e2e-test kernelserve)

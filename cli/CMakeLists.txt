find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(libzip REQUIRED IMPORTED_TARGET libzip)

# These only parse flags and print, and compile in a third of the time without the optimiser.
set(unoptimised
  calls.cc command_line.cc commands.cc report_json.cc report_text.cc subcommands.cc text.cc
  bench/plot.cc bench/results.cc bench/sweep.cc files/npy.cc files/tensor_file.cc)
set_source_files_properties(${unoptimised} main.cc preload.cc program.cc serve.cc bench/main.cc
  PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)
set_property(SOURCE command_line.cc PROPERTY COMPILE_DEFINITIONS KERNELSERVE_VERSION="${PROJECT_VERSION}")

# What needs neither the server nor the operators' references.
add_library(kernelserve_cli STATIC ${unoptimised}
  arguments.cc inputs.cc bench/roofline.cc files/near_names.cc files/npz.cc
  files/safetensors.cc files/temp_file.cc)
target_include_directories(kernelserve_cli PUBLIC ${KERNELSERVE_ROOT})
target_link_libraries(kernelserve_cli
  PUBLIC kernelserve_client kernelserve_formats
  PRIVATE kernelserve_abseil CLI11::CLI11 nlohmann_json::nlohmann_json PkgConfig::libzip)

# All but main, so that tests can run it on a fake device.
add_library(kernelserve_program STATIC preload.cc program.cc serve.cc)
target_link_libraries(kernelserve_program PUBLIC kernelserve_cli kernelserve_server)

add_executable(kernelserve main.cc)
target_link_libraries(kernelserve PRIVATE kernelserve_program)

add_executable(kernelserve-bench bench/main.cc bench/workload.cc)
target_link_libraries(kernelserve-bench PRIVATE kernelserve_cli kernelserve_harness)

find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(libzip REQUIRED IMPORTED_TARGET libzip)

# What needs no server, so that tests can link it.
add_library(kernelserve_cli STATIC
  arguments.cc calls.cc commands.cc flag.cc inputs.cc report_json.cc report_text.cc text.cc
  bench/command.cc bench/plot.cc bench/results.cc bench/roofline.cc bench/subject.cc bench/sweep.cc
  files/near_names.cc files/npy.cc files/npz.cc files/safetensors.cc files/stored_array.cc
  files/tensor_file.cc)
target_include_directories(kernelserve_cli PUBLIC ${KERNELSERVE_ROOT})
target_link_libraries(kernelserve_cli
  PUBLIC kernelserve_client
  PRIVATE kernelserve_harness nlohmann_json::nlohmann_json PkgConfig::libzip)

# All but main, so that tests can run it on a fake device.
add_library(kernelserve_program STATIC parser.cc preload.cc program.cc subcommands.cc)
set_property(SOURCE parser.cc PROPERTY COMPILE_DEFINITIONS KERNELSERVE_VERSION="${PROJECT_VERSION}")
target_link_libraries(kernelserve_program
  PUBLIC kernelserve_cli kernelserve_server
  PRIVATE CLI11::CLI11)

add_executable(kernelserve main.cc)
target_link_libraries(kernelserve PRIVATE kernelserve_program)

# These only parse flags and print, and compile in a third of the time without the optimiser.
set_source_files_properties(
  commands.cc flag.cc main.cc parser.cc preload.cc program.cc report_json.cc report_text.cc
  subcommands.cc calls.cc text.cc bench/command.cc bench/plot.cc bench/results.cc bench/sweep.cc
  PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(libzip REQUIRED IMPORTED_TARGET libzip)

# All but main, so that tests can link it.
add_library(kernelserve_cli STATIC
  arguments.cc commands.cc flag.cc inputs.cc report_json.cc report_text.cc
  files/near_names.cc files/npy.cc files/npz.cc files/safetensors.cc files/stored_array.cc
  files/tensor_file.cc)
target_include_directories(kernelserve_cli PUBLIC ${KERNELSERVE_ROOT})
target_link_libraries(kernelserve_cli
  PUBLIC kernelserve_client
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::libzip)

add_executable(kernelserve main.cc parser.cc subcommands.cc)
target_compile_definitions(kernelserve PRIVATE KERNELSERVE_VERSION="${PROJECT_VERSION}")
target_link_libraries(kernelserve PRIVATE kernelserve_cli kernelserve_server CLI11::CLI11)

# These only parse flags and print, and compile in a third of the time without the optimiser.
set_source_files_properties(
  main.cc parser.cc subcommands.cc flag.cc commands.cc report_json.cc report_text.cc
  PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

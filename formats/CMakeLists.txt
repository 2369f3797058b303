find_package(nlohmann_json GLOBAL)
if(NOT nlohmann_json_FOUND)
  message(FATAL_ERROR "nlohmann-json is missing. Install nlohmann-json3-dev (Debian and Ubuntu) or "
    "nlohmann_json (conda-forge), or name its prefix in CMAKE_PREFIX_PATH.")
endif()

add_library(kernelserve_formats STATIC mapped_file.cc safetensors.cc stored_array.cc)
target_include_directories(kernelserve_formats PUBLIC ${KERNELSERVE_ROOT})
target_link_libraries(kernelserve_formats
  PUBLIC kernelserve_types PRIVATE nlohmann_json::nlohmann_json)

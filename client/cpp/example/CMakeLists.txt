# A project of its own, built against an installed kernelserve:
#   cmake -S client/cpp/example -B example-build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(kernelserve_example LANGUAGES CXX)

find_package(kernelserve REQUIRED)

add_executable(kernelserve-example example.cc)
target_link_libraries(kernelserve-example PRIVATE kernelserve::client)

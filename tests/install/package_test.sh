#!/usr/bin/env bash
# Installs, moves the tree, and uses it as another project would.
source tests/install/common.sh

cmake --install "$build" --prefix "$folder/first" >/dev/null
prefix=$folder/moved
mv "$folder/first" "$prefix"

protoc --experimental_allow_proto3_optional -I "$prefix/share/kernelserve/proto" -o /dev/null \
  kernelserve/v1/service.proto

cp -R client/cpp/example "$folder/example"
cd "$folder"
# Those of the build find a gRPC that is not the system's, and its C++ library.
flags=$(sed -n 's/^CMAKE_EXE_LINKER_FLAGS:[A-Z]*=//p' "$build/CMakeCache.txt")
LDFLAGS=$flags cmake -S example -B example-build -G Ninja -DCMAKE_PREFIX_PATH="$prefix"
cmake --build example-build
# shellcheck disable=SC2016  # The inner shell expands it.
"$root/scripts/with-server.sh" "$prefix/bin/kernelserve" \
  sh -c 'example-build/kernelserve-example "$KERNELSERVE_SERVER"' >output
for op in gemm add grouped_gemm attention trimul; do
  expect_line output "^$op\.[a-z0-9_]+ took "
done

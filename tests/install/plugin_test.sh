#!/usr/bin/env bash
# Builds the example plug-in outside the tree, against the installed package, and uses it. Its CUDA
# kernel is built if the server's are, and runs if there is a GPU.
source tests/install/common.sh

prefix=$folder/prefix
cmake --install "$build" --prefix "$prefix" >/dev/null
cuda=OFF
if [[ -e $build/lib/libkernelserve_cuda.so ]]; then cuda=ON; fi
cd "$folder"
cmake -S "$prefix/share/doc/kernelserve/examples/vector_add" -B . -G Ninja \
  -DCMAKE_PREFIX_PATH="$prefix" -DVECTOR_ADD_CUDA=$cuda -DCMAKE_C_FLAGS="-Wall -Wextra -Werror"
cmake --build .
if ldd vector_add.so | grep kernelserve; then fail "a plug-in must need none of our libraries"; fi

PATH=$prefix/bin:$PATH
kernelserve selftest --plugin vector_add.so --op vector_add --all-configs | tee output
expect_line output '^(21|26) passed, 0 failed, 0 skipped'

KERNELSERVE_PLUGIN=vector_add.so "$root/scripts/with-server.sh" kernelserve bash -ec '
  kernelserve ops
  kernelserve run vector_add a=1,2,3 b=10,20,30 --attr alpha=2
  kernelserve run vector_add a=1,2,3 b=10,20,30 --space full --json
  kernelserve bench vector_add "a=f32[N]" "b=f32[N]" --sweep N=1000,70001 --all-configs \
    --no-roofline --samples 2' | tee output
expect_line output '^vector_add +vector_add\.(cpu|cuda) '
expect_line output '^out +f32\[3\] 21 42 63$'
expect_line output '"candidates_timed": [45]'
expect_line output '^70001 +vector_add\.(cpu|cuda):16384 .* ok$'

#!/usr/bin/env bash
# Unpacks the tarball outside the checkout, and runs it with an empty environment.
source tests/install/common.sh

tarball=$(scripts/package.sh "$build" "$folder")
tree="$folder/a new place"
mkdir "$tree"
tar -C "$tree" --strip-components=1 -xzf "$tarball"
cd "$tree"

# The HIP back end uses the machine's own ROCm.
find bin lib -maxdepth 1 \( -path 'bin/*' -o -name '*.so' \) ! -name libkernelserve_hip.so \
  -exec env -i "$(command -v ldd)" {} + | grep -F '=>' >"$folder/loaded"
expect_line "$folder/loaded" "libgrpc.* => $tree/"
if grep -vF "=> $tree/" "$folder/loaded" | grep -vE '^\slib(c|m|mvec|dl|rt|pthread)\.so'; then
  fail "these libraries come from outside the tarball"
fi
if find . | grep -E 'lib(c\.so|cuda\.so|cublas)'; then fail "these must not be bundled"; fi
if [[ -e $build/lib/libkernelserve_cuda.so && ! -e lib/libkernelserve_cuda.so ]]; then
  fail "the CUDA back end is missing"
fi
if [[ -e $build/lib/libkernelserve_onednn.so ]]; then
  expect_line "$folder/loaded" "libdnnl.* => $tree/"
fi
expect_line share/doc/kernelserve/LICENSE 'Apache License'
grep -qi copyright share/doc/kernelserve/third-party/libopenblas*.txt || fail "a notice is missing"

env -i PATH=/usr/bin:/bin "$root/scripts/with-server.sh" bin/kernelserve \
  bin/kernelserve run add a=1.5,2 b=10,20 >"$folder/output"
expect_line "$folder/output" '11\.5.*22'
env -i bin/kernelserve bench --help >"$folder/output"
expect_line "$folder/output" 'Usage: kernelserve bench'
env -i bin/kernelserve selftest --op gemm --tier small --case odd >"$folder/output"
expect_line "$folder/output" '^[1-9][0-9]* passed, 0 failed'

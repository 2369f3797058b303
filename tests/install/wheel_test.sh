#!/usr/bin/env bash
# Installs the Python package with its kernels from a git URL, and then the wheel that this made.
# It compiles once, for the CPU and without the optimiser.
source tests/install/common.sh
python=$2

# A repository of the working tree as it is, committed or not.
repository=(git --git-dir "$folder/kernelserve.git" -c user.name=test -c user.email=test@localhost)
git init --quiet --bare "$folder/kernelserve.git"
"${repository[@]}" --work-tree . add --all
"${repository[@]}" --work-tree . commit --quiet --message "The working tree"

cd "$folder"
# `make test` exports its CMAKE_ARGS, and scikit-build-core would take them.
unset PYTHONPATH KERNELSERVE_SERVER CMAKE_ARGS
install=("$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --no-compile)
# pip keeps the wheel that it builds from a commit.
SKBUILD_CMAKE_DEFINE="KERNELSERVE_CUDA=OFF;KERNELSERVE_OPTIMIZE=-O0" \
  "${install[@]}" --cache-dir cache --target from-git \
  "git+file://$folder/kernelserve.git@$("${repository[@]}" rev-parse HEAD)"
"${install[@]}" --target from-wheel "$(find cache -name 'kernelserve-*.whl')"
rm -rf kernelserve.git cache

for target in from-git from-wheel; do
  ldd "$target"/_kernelserve.*.so >libraries
  if grep -E 'grpc|protobuf|torch|blas|not found' libraries; then fail "it links too much"; fi
  if grep -E 'absl|kernelserve' libraries | grep -v "$target/"; then fail "it does not stand alone"; fi
  PYTHONPATH=$target "$python" -c '
import sys, numpy, kernelserve
out = kernelserve.ops.mm(numpy.float32([[1, 2]]), numpy.float32([[3], [4]]))
logits = kernelserve.connect("local", models=sys.argv[1]).model("version1").outputs
print(kernelserve.__file__, kernelserve.default_client().is_local, out, "logits" in logits)' \
    "$root/tests/e2e/models" >output
  expect_line output "^$folder/$target/kernelserve/__init__.py True \[\[11\.\]\] True$"
done

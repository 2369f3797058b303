#!/usr/bin/env bash
# The last step of `make demo`: runs the demo program against a server of its own.
#   scripts/demo.sh BUILD_FOLDER
set -euo pipefail
scripts=$(dirname "$0")
build=$1

echo
if [[ -n $("$scripts/list-gpus.sh") && ! -e $build/lib/libkernelserve_cuda.so ]]; then
  echo "This machine has an NVIDIA GPU, but the demo runs on the CPU: the GPU kernels were not built."
  echo "They need a recent CUDA toolkit's nvcc; see \"CUDA\" in docs/building.md."
  echo
fi
exec "$scripts/with-server.sh" "$build/bin/kernelserve" "$build/bin/kernelserve-demo"

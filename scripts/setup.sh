#!/usr/bin/env bash
# Installs whatever is missing of some groups of packages, on Debian 12 or Ubuntu 24.04.
#   scripts/setup.sh [build] [test] [package] [lint] [sanitize] [deploy] [hip] [torch] [current-grpc]
# With SETUP=0 it does nothing.
set -euo pipefail
cd "$(dirname "$0")/.."

# PACKAGE=PROGRAM is not needed where that program is on the PATH, from whatever source.
declare -A GROUP=(
  [build]="g++=g++ cmake=cmake ninja-build=ninja pkg-config=pkg-config protobuf-compiler=protoc
           libgrpc++-dev libprotobuf-dev prometheus-cpp-dev libcivetweb-dev libopenblas-dev
           libdnnl-dev nlohmann-json3-dev libzip-dev libnghttp2-dev libcli11-dev zlib1g-dev
           libssl-dev"
  [test]="libgtest-dev libgmock-dev python3-dev python3-venv libb64-0d openssl=openssl nginx haproxy"
  [package]="patchelf=patchelf"
  [lint]="git=git clang-format-22=clang-format-22 clang-tidy-22=clang-tidy-22
          shellcheck=shellcheck python3-venv libclang-rt-22-dev"
  [sanitize]="clang-22 libclang-rt-22-dev"
  [deploy]="prometheus=prometheus"
  [hip]="clang-22 lld-22 clang-tools-22 llvm-22 libamdhip64-dev"
  [torch]="python3-venv"
  [current-grpc]="pkg-config=pkg-config"
)

# What Debian lacks comes from conda-forge, into .tools/.
declare -A CONDA_GROUP=(
  [test]="grpcurl=1.9.3"
  [deploy]="kubernetes-helm=4.2.0 kubernetes-server=1.34.3 etcd=3.4.16 docker-compose=5.5.1"
  [hip]="rocm-device-libs=6.4.3"
)

is_present() {
  if [[ $1 == *=* ]]; then
    command -v "${1#*=}" >/dev/null
  else
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null) == installed* ]]
  fi
}

install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "There is no apt-get here, so going on as if this system had its equivalents of: $*"
    return
  fi
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "Packages are missing, and there is no sudo. As root, run: apt-get install $*" >&2
      exit 1
    fi
    apt=(sudo "${apt[@]}")
  fi
  echo "Installing with apt-get: $*"
  # One broken source need not stop us; the next command says if a package cannot be had.
  "${apt[@]}" update || true
  "${apt[@]}" install --yes --no-install-recommends "$@" >/dev/null
}

install_python_packages() {
  local wanted=scripts/$1-requirements.txt installed=.venv/installed-$1.txt
  cmp -s "$wanted" "$installed" && return
  echo "Installing with pip, into .venv: $(xargs <"$wanted")"
  [[ -x .venv/bin/pip ]] || python3 -m venv .venv
  .venv/bin/pip install --quiet --requirement "$wanted"
  cp "$wanted" "$installed"
}

# PyPI's perf-analyzer needs a newer glibc than Debian 12's, but this old tritonclient holds the
# program too. It loads libb64 and CUDA's runtime, with or without a GPU.
install_perf_analyzer() {
  [[ -d .venv/perf_analyzer ]] && return
  echo "Installing with pip, into .venv: perf_analyzer"
  .venv/bin/pip install --quiet --no-deps --target .venv/perf_analyzer \
    tritonclient==2.51.0 nvidia-cuda-runtime-cu12==12.9.79
}

# KServe's SDK asks for an older protobuf than the tests have, and for much that only its model
# server uses. So it has a folder of its own, with just what importing it takes.
install_kserve_sdk() {
  [[ -d .venv/kserve/kserve ]] && return
  echo "Installing with pip, into .venv: kserve"
  local install=(.venv/bin/pip install --quiet --no-compile --target .venv/kserve)
  "${install[@]}" 'cloudevents<2' fastapi httpx 'kubernetes<34' orjson prometheus-client psutil \
    pytz six tabulate timing-asgi uvicorn watchfiles
  "${install[@]}" --no-deps kserve==0.21.0 grpc-interceptor 'pandas<3'
}

# conda WHAT MICROMAMBA_ARGUMENT...: without micromamba, says so and goes on, except in CI.
conda() {
  if ! command -v micromamba >/dev/null; then
    echo "There is no micromamba, so what needs these is skipped: $1"
    echo "To get it, see https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
    [[ -z ${CI:-} ]]
    return
  fi
  echo "Installing with micromamba: $1"
  micromamba "${@:2}" --quiet --yes --override-channels --channel conda-forge
}

# Each of these packages is whole by itself; what they name as dependencies, the system has.
install_conda_packages() {
  local verb=install
  [[ -d .tools/conda-meta ]] || verb=create
  conda "$*" "$verb" --no-deps --prefix "$PWD/.tools" "$@"
}

# Debian's PyTorch is too old, and PyPI's brings gigabytes of CUDA.
install_torch() {
  local wanted=(grpcio hpack protobuf ml_dtypes pytest torchao==0.18.0 transformers==5.27.1)
  grep -qsxF "${wanted[*]}" .venv/torch/complete && return
  [[ -e .venv/torch/complete ]] ||
    conda PyTorch create --prefix "$PWD/.venv/torch" python=3.11 pytorch-cpu=2.10 nomkl pip
  [[ -x .venv/torch/bin/pip ]] || return 0
  .venv/torch/bin/pip install --quiet --no-compile "${wanted[@]}"
  echo "${wanted[*]}" >.venv/torch/complete
}

# Boltz, Protenix and OpenFold3 are the tests' oracles. Their own lists of dependencies would bring
# CUDA and replace PyTorch, so each is followed by just what importing its Pairformer takes.
install_pairformers() {
  local wanted=(
    boltz==2.2.1 einops fairscale scipy
    protenix==2.0.0 optree rdkit
    openfold3==0.5.0 absl-py biotite biotraj certifi charset-normalizer gemmi idna ml-collections
    msgpack requests urllib3
  )
  grep -qsxF "${wanted[*]}" .venv/torch/pairformers && return
  [[ -x .venv/torch/bin/pip ]] || return 0
  .venv/torch/bin/pip install --quiet --no-compile --no-deps "${wanted[@]}"
  echo "${wanted[*]}" >.venv/torch/pairformers
}

install_current_grpc() {
  [[ -e .venv/grpc/lib/pkgconfig/grpc++.pc ]] ||
    conda gRPC create --prefix "$PWD/.venv/grpc" libgrpc=1.83 prometheus-cpp zlib
}

[[ ${SETUP:-1} == 0 ]] && exit
missing=()
missing_conda=()
for group in "$@"; do
  for entry in ${GROUP[$group]:?"is not a group; the groups are: ${!GROUP[*]}"}; do
    is_present "$entry" || missing+=("${entry%=*}")
  done
  for entry in ${CONDA_GROUP[$group]:-}; do
    compgen -G ".tools/conda-meta/${entry/=/-}-*.json" >/dev/null || missing_conda+=("$entry")
  done
done
if ((${#missing[@]} > 0)); then install_packages "${missing[@]}"; fi
if ((${#missing_conda[@]} > 0)); then install_conda_packages "${missing_conda[@]}"; fi
for group in lint test; do
  if [[ " $* " == *" $group "* ]]; then install_python_packages "$group"; fi
done
if [[ " $* " == *" test "* ]]; then
  install_perf_analyzer
  install_kserve_sdk
fi
if [[ " $* " == *" torch "* ]]; then
  install_torch
  install_pairformers
fi
if [[ " $* " == *" current-grpc "* ]]; then install_current_grpc; fi

#!/usr/bin/env bash
# Runs every linter, and fails if any of them does.
#   scripts/lint.sh [PATH...]            only the files under these paths
#   scripts/lint.sh --format [PATH...]   rewrites the files' layout instead
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/.venv/bin:$PATH

format=false
if [[ ${1:-} == --format ]]; then
  format=true
  shift
fi
paths=("$@")
failed=()

TIDY=(clang-tidy-22 --quiet --extra-arg=-fno-caret-diagnostics)
CXX_FILES='\.(c|cc|h|cu|cuh|hip)$'

# The files that git does not ignore and whose paths match.
files() {
  git ls-files --cached --others --exclude-standard -- "${paths[@]}" | { grep -E "$1" || true; } |
    { xargs -r -d '\n' ls 2>/dev/null || true; }
}

# check NAME PATTERN XARGS_ARGUMENT...
check() {
  echo "lint: $1"
  files "$2" | xargs -r -d '\n' "${@:3}" || failed+=("$1")
}

# tidy NAME PATTERN CLANG_TIDY_ARGUMENT...
tidy() { check "$1" "$2" -P "${JOBS:-$(nproc)}" -I FILE "${TIDY[@]}" FILE "${@:3}"; }

# The whole tree goes in the batches of a unity build, which parse their headers once.
tidy_cxx() {
  [[ -n $(files '\.cc$') ]] || return 0
  local build=build-lint unity=OFF
  ((${#paths[@]} > 0)) || build=build-lint-unity unity=ON
  cmake --preset lint -B $build -DKERNELSERVE_UNITY=$unity >/dev/null
  cmake --build $build --target kernelserve_proto_headers kernelserve_server_headers >/dev/null
  if [[ $unity == OFF ]]; then
    tidy "clang-tidy on C++" '\.cc$' -p $build
    return
  fi
  echo "lint: clang-tidy on C++"
  sed -n 's/^ *"file": "\(.*\)".*/\1/p' $build/compile_commands.json | grep -v '\.pb\.cc$\|\.c$\|emulated\|nanobind' |
    sort -u | xargs -d '\n' -P "${JOBS:-$(nproc)}" -n 1 "${TIDY[@]}" -p $build \
    --checks=-bugprone-suspicious-include || failed+=("clang-tidy on C++")
  tidy "clang-tidy on C++ outside that build" '^(client/cpp/example|tests/sanitizers)/.*\.cc$' -- \
    -std=c++20 -I. -Iclient/cpp/include -Ikernels/core/include
}

# clang cannot read nvcc's command lines, so the flags are given here. Its host pass parses the
# device code too.
tidy_cuda() {
  local toolkit=${CUDA_HOME:-/usr/local/cuda}
  if [[ ! -e $toolkit/include/cuda_runtime.h ]]; then
    echo "lint: skipping clang-tidy on CUDA: there is no toolkit in $toolkit; set CUDA_HOME"
    [[ -z ${CI:-} ]] || failed+=("clang-tidy on CUDA")
    return
  fi
  # branch-clone takes any two asm statements for the same.
  local singly='\.cu$' flags=('--checks=-bugprone-branch-clone,-bugprone-suspicious-include' --
    -x cuda --cuda-host-only --cuda-path="$toolkit" --cuda-gpu-arch=sm_90a -std=c++20
    -DKS_CUDA_ARCHITECTURES='"90"' -Wno-unknown-cuda-version -I"$PWD" -Ikernels/core/include
    -isystem "$toolkit/include/cccl")
  if ((${#paths[@]} == 0)); then
    singly='^(examples|tests)/.*\.cu$'
    echo "lint: clang-tidy on the kernels' bundles"
    printf '%s\n' build-lint-unity/bundles/*.cu |
      xargs -P "${JOBS:-$(nproc)}" -I FILE "${TIDY[@]}" FILE "${flags[@]}" ||
      failed+=("clang-tidy on the kernels' bundles")
  fi
  tidy "clang-tidy on CUDA" "$singly" "${flags[@]}"
}

# C is for plug-ins, which build outside the project and see only its public headers.
tidy_c() { tidy "clang-tidy on C" '\.c$' -- -std=c11 -Ikernels/core/include; }

# Tests need no annotations, and the Python package has settings of its own. Scripts in different
# folders may share a name, so each top folder is checked apart.
check_types() {
  local folder untyped='^(client|tests)/|/(test_[^/]*|conftest)\.py$'
  for folder in $(files '\.py$' | grep -vE "$untyped" | cut -d/ -f1 | sort -u); do
    echo "lint: mypy on $folder"
    files "^$folder/.*\.py$" | grep -vE "$untyped" | xargs -d '\n' mypy --no-error-summary ||
      failed+=("mypy on $folder")
  done
  check "mypy on the Python package" '^client/python/pyproject.toml$' \
    mypy --no-error-summary --config-file
}

if $format; then
  check clang-format "$CXX_FILES" clang-format-22 -i
  check "ruff format" '\.pyi?$' ruff format --quiet
else
  check clang-format "$CXX_FILES" clang-format-22 --dry-run --Werror
  check "ruff format" '\.pyi?$' ruff format --quiet --diff
  check ruff '\.pyi?$' ruff check --quiet
  check_types
  check shellcheck '\.sh$|^\.ci/run$' shellcheck
  tidy_c
  tidy_cxx
  tidy_cuda
fi

if ((${#failed[@]} > 0)); then
  printf 'lint: FAILED: %s\n' "${failed[@]}" >&2
  exit 1
fi

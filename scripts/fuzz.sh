#!/usr/bin/env bash
# Runs one fuzzer of an asan build. Its corpus and its findings stay in BUILD_FOLDER/fuzz/NAME.
#   scripts/fuzz.sh [--fresh] BUILD_FOLDER NAME [LIBFUZZER_FLAG...]
# With --fresh it starts from the seeds alone, and keeps no corpus.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")

corpus=
if [[ ${1:-} == --fresh ]]; then
  corpus=$(mktemp -d)
  trap 'rm -rf "$corpus"' EXIT
  shift
fi
folder=${1:?the build folder is missing}/fuzz/${2:?the name is missing}
mkdir -p "$folder/corpus"
inputs=("${corpus:-$folder/corpus}")
if [[ $2 == files ]]; then inputs+=("$root/tests/client/fixtures"); fi

echo "fuzz: $2"
"$1/bin/$2_fuzzer" --write-seeds="${inputs[0]}" -artifact_prefix="$folder/" -timeout=120 \
  -verbosity=0 -print_funcs=0 -print_final_stats=1 "${@:3}" "${inputs[@]}"

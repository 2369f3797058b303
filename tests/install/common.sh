# Shared by the tests here. Each starts in the repository's root, and takes the build folder.
# shellcheck shell=bash disable=SC2034
set -euo pipefail
root=$PWD
build=$1
folder=$(realpath "$(mktemp -d)")
trap 'rm -rf "$folder"' EXIT

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# expect_line FILE REGEX
expect_line() { grep -qE "$2" "$1" || fail "no line matches '$2' in: $(cat "$1")"; }

#!/usr/bin/env bash
# The demo checks all four families with only what `make demo` builds, and no server outlives it.
source tests/install/common.sh

expect_stopped() {
  local address
  address=$(sed -n 's/^kernelserve: serving on \([^ ]*\) .*/\1/p' "$folder/output")
  [[ -n $address ]] || fail "no server started: $(cat "$folder/output")"
  expect_line "$folder/output" '^kernelserve: shutting down'
  if "$build/bin/kernelserve" status --server "$address" --timeout 0.5; then
    fail "the server still runs"
  fi
}

read -ra targets < <(env -u MAKEFLAGS make --dry-run demo | sed -n 's/.* --target //p')
ninja -C "$build" -t commands "${targets[@]}" | grep -oP ' -o \K(bin|lib)/\S+' >"$folder/built"
expect_line "$folder/built" '^bin/kernelserve-selftest$'  # Only a GPU's start-up would miss it.
(cd "$build" && xargs cp --parents --target-directory "$folder" <"$folder/built")

scripts/demo.sh "$folder" 2>&1 | tee "$folder/output"
for op in gemm grouped_gemm attention trimul; do
  expect_line "$folder/output" "^$op\.[a-z0-9_]+ .* ok$"
done
expect_stopped

status=0
scripts/with-server.sh "$build/bin/kernelserve" sh -c 'exit 7' >"$folder/output" 2>&1 || status=$?
((status == 7)) || fail "the command's exit status became $status"
expect_stopped

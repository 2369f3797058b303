#!/usr/bin/env bash
# Runs a command beside a new server on free loopback ports, and stops the server however the
# command ends. The command finds the address in KERNELSERVE_SERVER, and the pid in SERVER_PID.
#   scripts/with-server.sh PATH/TO/kernelserve COMMAND [ARGUMENT...]
set -euo pipefail

folder=$(mktemp -d)
server=
stop() {
  if [[ -n $server ]] && kill "$server" 2>/dev/null; then wait "$server" || true; fi
  rm -rf "$folder"
}
trap stop EXIT

"$1" serve --listen 127.0.0.1:0 --metrics-listen 127.0.0.1:0 --ready-file "$folder/ready" &
server=$!
until [[ -e $folder/ready ]]; do
  if ! kill -0 "$server" 2>/dev/null || ((SECONDS > 120)); then
    echo "The server did not start." >&2
    exit 1
  fi
  sleep 0.05
done

SERVER_PID=$(sed -E 's/.*"pid":([0-9]*).*/\1/' "$folder/ready") \
  KERNELSERVE_SERVER=$(sed -E 's/.*"listen":"([^"]*)".*/\1/' "$folder/ready") "${@:2}"

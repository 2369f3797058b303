#!/usr/bin/env bash
# The image's health check. It asks /readyz, which needs no certificate whatever gRPC demands, and
# uses bash's own sockets, which spares the image an HTTP client.
set -euo pipefail

address=${KERNELSERVE_METRICS_LISTEN:?}
[[ $address != off ]] || exec kernelserve health

host=${address%:*}
case $host in
  0.0.0.0) host=127.0.0.1 ;;
  '[::]') host=::1 ;;
esac
exec 3<>"/dev/tcp/${host//[\[\]]/}/${address##*:}"
printf 'GET /readyz HTTP/1.0\r\n\r\n' >&3
read -r -t 4 _ code _ <&3
echo "/readyz: $code"
[[ $code == 200 ]]

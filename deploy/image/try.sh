#!/usr/bin/env bash
# Builds one of the Dockerfile's targets with neither Docker nor a registry, on a Debian 12 base that
# debootstrap makes, and checks the image. It needs root, buildah and debootstrap, and leaves nothing.
#   deploy/image/try.sh cpu|cuda [BUILDAH_BUD_FLAG...]
# For cuda the base gains the toolkit in $CUDA_HOME. BASE_PACKAGES adds packages to the base, and
# MIRROR names Debian's mirror.
set -euo pipefail
cd "$(dirname "$0")/../.."

target=${1:-}
if [[ ! $target =~ ^(cpu|cuda)$ ]]; then
  echo "usage: $0 cpu|cuda [BUILDAH_BUD_FLAG...]" >&2
  exit 2
fi
if ((EUID != 0)) || ! hash buildah debootstrap; then
  echo "Run this as root, after: apt-get install buildah debootstrap" >&2
  exit 1
fi

work=$(mktemp -d -p /var/tmp)
server=
finish() {
  if [[ -n $server ]] && kill "$server" 2>/dev/null; then wait "$server" || true; fi
  rm -rf --one-file-system "$work"
}
trap finish EXIT
chmod 755 "$work"  # The image's user must reach its root.
export BUILDAH_ISOLATION=chroot
buildah=(buildah --root "$work/storage" --runroot "$work/run" --storage-driver vfs)

# The toolkit, less the large libraries that the build does not link.
add_cuda() {
  mkdir "$1/usr/local/cuda"
  tar -C "${CUDA_HOME:-/usr/local/cuda}" -c --exclude='lib'{cudnn,cufft,curand,cusolver,cusparse,nccl,npp}'*' \
    --exclude='libcublas*' --exclude='nsight*' . | tar -C "$1/usr/local/cuda" -x
}

make_base() {
  local container root packages
  read -ra packages <<<"${BASE_PACKAGES:-}"
  container=$("${buildah[@]}" from scratch)
  root=$("${buildah[@]}" mount "$container")
  debootstrap --variant=minbase bookworm "$root" "${MIRROR:-http://deb.debian.org/debian}" >/dev/null
  if [[ $target == cuda ]]; then add_cuda "$root"; fi
  "${buildah[@]}" run "$container" env DEBIAN_FRONTEND=noninteractive sh -c \
    'apt-get -qq update && apt-get -qq install -y --no-install-recommends "$@" && apt-get clean' \
    - "${packages[@]}" >/dev/null
  "${buildah[@]}" commit --quiet --rm --format docker "$container" localhost/base >/dev/null
}

make_base
# Docker's format, because OCI's has no health check.
"${buildah[@]}" bud --pull-never --format docker --target "$target" --tag localhost/kernelserve \
  --build-arg "${target^^}_BUILD_BASE=localhost/base" --build-arg "${target^^}_BASE=localhost/base" \
  "${@:2}" .

container=$("${buildah[@]}" from --pull-never localhost/kernelserve)
root=$("${buildah[@]}" mount "$container")
inside() { "${buildah[@]}" run "$container" -- "$@"; }

[[ $(inside id -u) == 10001 ]]
if [[ $target == cuda ]]; then
  libraries=$(inside ldd /opt/kernelserve/lib/libkernelserve_cuda.so)
  if grep 'not found' <<<"$libraries"; then exit 1; fi
fi

# A chroot shares this machine's network and has no card, so: free loopback ports, and the CPU.
inside kernelserve serve --device cpu --listen 127.0.0.1:0 --metrics-listen 127.0.0.1:0 \
  --ready-file /tmp/ready &
runner=$!
until [[ -e $root/tmp/ready ]]; do
  kill -0 "$runner"
  sleep 0.2
done
ready() { sed -E "s/.*\"$1\":\"?([^\",}]*).*/\1/" "$root/tmp/ready"; }
# The supervisor, which is the container's first process.
server=$(awk '/^PPid/ {print $2}' "/proc/$(ready pid)/status")
metrics=$(ready metrics)
healthy() { inside env "KERNELSERVE_METRICS_LISTEN=$metrics" /opt/kernelserve/libexec/ready.sh; }

healthy
inside kernelserve bench gemm 'a=f32[64,64]' 'b=f32[64,64]' --server "$(ready listen)"
kill "$server"
server=
wait "$runner"
echo "The $target image ($(du -sm "$root" | cut -f1) MiB) serves on the CPU as user 10001, and stops cleanly."

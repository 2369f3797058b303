#!/usr/bin/env bash
# Makes a tarball of a finished build that runs from any folder, and prints its path.
#   scripts/package.sh [--e2e] BUILD_FOLDER OUTPUT_FOLDER
# With --e2e it also holds the end-to-end test program.
# shellcheck disable=SC2016  # $ORIGIN and ${Package} are for the loader and for dpkg-query.
set -euo pipefail
shopt -s inherit_errexit

suffix=
if [[ ${1:-} == --e2e ]]; then
  suffix=-e2e
  shift
fi
build=${1:?the build folder is missing}
output=${2:?the output folder is missing}

# These come from the machine that runs the programs: glibc and the GPU's driver.
HOST_LIBRARIES='^(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|util|cuda))\.so'
# These are compiled into the programs, so the loader does not name them.
HEADER_PACKAGES=(libcli11-dev nlohmann-json3-dev)

cached() { sed -n "s/^$1:[A-Z]*=//p" "$build/CMakeCache.txt"; }

name=kernelserve-$(cached CMAKE_PROJECT_VERSION)-linux-$(uname -m)$suffix
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
tree=$stage/$name
libdir=$(cached CMAKE_INSTALL_LIBDIR)
# Apart from ours, so that a program that links the client does not pick up our libstdc++.
bundled=$tree/$libdir/kernelserve
notices=$tree/share/doc/kernelserve/third-party

# The paths of the libraries that the given files load from outside the tree.
needed_libraries() {
  local listing soname path
  listing=$(ldd "$@")
  if grep 'not found' <<<"$listing" >&2; then return 1; fi
  awk '$2 == "=>" {print $1, $3}' <<<"$listing" | sort -u | while read -r soname path; do
    [[ $soname =~ $HOST_LIBRARIES || $path == "$tree"/* ]] || echo "$path"
  done
}

# The packages that own the given libraries. A merged /usr makes dpkg's folder names unreliable.
owners() {
  realpath "$@" | sed 's|.*/|*/|' | xargs -d '\n' dpkg-query --search | cut -d: -f1 | sort -u
}

copy_notices() {
  local package
  for package in "$@"; do
    cp -L "/usr/share/doc/$package/copyright" "$notices/$package.txt"
  done
  # The notices refer to these texts, and the list says where each library's source is.
  cp -RL /usr/share/common-licenses "$notices/"
  {
    echo "These packages of $(sed -n 's/^PRETTY_NAME=//p' /etc/os-release) are included."
    echo "Only their run paths are changed. \`apt-get source SOURCE=VERSION\` fetches their source."
    dpkg-query --show --showformat='${Package}: ${source:Package}=${source:Version}\n' "$@"
    if [[ -e $tree/$libdir/libkernelserve_cuda.so ]]; then
      echo "libkernelserve_cuda.so holds NVIDIA's CUDA runtime, under the CUDA Toolkit's licence:"
      echo "https://docs.nvidia.com/cuda/eula/"
    fi
  } >"$notices/README.txt"
}

cmake --install "$build" --prefix "$tree" --strip >/dev/null
if [[ -n $suffix ]]; then
  cmake --install "$build" --prefix "$tree" --strip --component e2e-test >/dev/null
fi
ours=("$tree"/bin/* "$tree/$libdir"/*.so)
# HIP's runtime must match the host's driver, so it and what it loads stay out.
mapfile -t bundling < <(printf '%s\n' "${ours[@]}" | grep -v '/libkernelserve_hip\.so$')
listed=$(needed_libraries "${bundling[@]}")
mapfile -t libraries <<<"$listed"
listed=$(owners "${libraries[@]}")
mapfile -t packages <<<"$listed"

mkdir -p "$bundled" "$notices" "$output"
cp -L "${libraries[@]}" "$bundled/"
copy_notices "${packages[@]}" "${HEADER_PACKAGES[@]}"
for file in "$bundled"/*; do patchelf --set-rpath '$ORIGIN' "$file"; done
for file in "${ours[@]}"; do
  path=\$ORIGIN/../$libdir:\$ORIGIN/../$libdir/kernelserve
  [[ $file != */libkernelserve_hip.so ]] || path+=:/opt/rocm/lib
  patchelf --set-rpath "$path" "$file"
done

tar -C "$stage" --owner=0 --group=0 --sort=name -czf "$output/$name.tar.gz" "$name"
echo "$output/$name.tar.gz"

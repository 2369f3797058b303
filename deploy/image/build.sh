#!/usr/bin/env bash
# In the Dockerfile's build stages: builds, and leaves in /stage what the image needs.
#   deploy/image/build.sh [CMAKE_FLAG...]
set -euo pipefail
cd "$(dirname "$0")/../.."

cmake --preset release -DKERNELSERVE_TESTS=OFF "$@"
cmake --build build --parallel "${JOBS:-$(nproc)}"
cmake --install build --prefix /stage --strip >/dev/null
install -D --target-directory /stage/libexec deploy/image/{prepare,ready}.sh

# The image installs these with apt, so that scanners and updates see them. A GPU's runtime is the
# base's business. A merged /usr makes dpkg's folder names unreliable.
shopt -s nullglob
ldd /stage/bin/* /stage/lib/*_onednn.so |
  awk '$2 == "=>" && $3 !~ "^/stage/" {print $3}' | sort -u | xargs realpath |
  sed 's|.*/|*/|' | xargs dpkg-query --search | cut -d: -f1 | sort -u >/stage/libexec/packages.txt

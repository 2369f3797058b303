#!/usr/bin/env bash
# In the Dockerfile's final stages: installs the libraries that the programs load, and adds the user.
set -euo pipefail
cd "$(dirname "$0")"

export DEBIAN_FRONTEND=noninteractive
apt-get -qq update
xargs --arg-file packages.txt apt-get -qq install --yes --no-install-recommends >/dev/null
apt-get clean
rm -rf /var/lib/apt/lists/*

groupadd --gid 10001 kernelserve
useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home --shell /usr/sbin/nologin kernelserve
ln -s "$(realpath ../bin/kernelserve)" /usr/local/bin/
# Bases that do not match fail here, not in production.
kernelserve --version

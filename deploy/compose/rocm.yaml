# RENDER_GID=$(stat -c %g /dev/kfd) docker compose -f compose.yaml -f deploy/compose/rocm.yaml up
services:
  server:
    image: kernelserve:rocm
    build: {target: rocm}
    devices: [/dev/kfd, /dev/dri]
    group_add: ["${RENDER_GID:?set it to the number of the group that owns /dev/kfd}"]

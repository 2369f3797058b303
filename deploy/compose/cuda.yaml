# docker compose -f compose.yaml -f deploy/compose/cuda.yaml up
services:
  server:
    image: kernelserve:cuda
    build: {target: cuda}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

# MODELS=./models docker compose -f compose.yaml -f deploy/compose/models.yaml up
services:
  server:
    environment:
      KERNELSERVE_MODELS: /models
    volumes:
      - type: bind
        source: "${MODELS:?set it to the folder that holds your model folders}"
        target: /models
        read_only: true

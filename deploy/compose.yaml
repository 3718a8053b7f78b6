# From the checkout's root, after ./download_model_repo.sh and make env:
#
#   docker compose --file deploy/compose.yaml up --build
#
# Add --profile gateway for viewers, and --profile node with SEND_TO=AET@HOST:PORT and
# ALLOW_CALLER=AET for the PACS.
# Viewers call http://127.0.0.1:8010/KEY/, with the key that the gateway's log shows at its start.
name: monai-triton

x-client: &client
  image: monai-triton:${TRITON:-26.07}
  pull_policy: never # triton builds it
  depends_on: [triton]
  environment:
    MONAI_TRITON_URL: grpc://triton:8001
  healthcheck:
    disable: true # the image's is for Triton
  restart: unless-stopped

services:
  triton:
    image: monai-triton:${TRITON:-26.07}
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        TRITON: ${TRITON:-26.07}
    # The host's /dev/shm: Docker's own 64 MB cannot hold a CT, and clients here can share it.
    ipc: host
    # CUDA shared memory works only between processes that see each other's ids.
    pid: host
    restart: unless-stopped
    stop_grace_period: 60s
    ports: # on loopback, since Triton has no authentication
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
      - 127.0.0.1:8002:8002
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  gateway:
    <<: *client
    profiles: [gateway]
    command:
      - monai-triton
      - gateway
      - --host=0.0.0.0
      - --port=8010
      - --folder=/data
      - --pacs=${PACS_URL:-}
      - --allow-origin=${OHIF_ORIGIN:-}
    ports:
      - ${GATEWAY_HOST:-127.0.0.1}:8010:8010
    volumes:
      - gateway:/data

  node:
    <<: *client
    profiles: [node]
    command:
      - monai-triton
      - receive
      - --host=0.0.0.0
      - --port=11112
      - --spool=/spool
      - --send-to=${SEND_TO:-}
      - --allow-caller=${ALLOW_CALLER:-}
    ports:
      - ${NODE_HOST:-127.0.0.1}:11112:11112
    volumes:
      - spool:/spool

volumes:
  gateway:
  spool:

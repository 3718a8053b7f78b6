# From the checkout's root, after ./download_model_repo.sh and make env:
#
#   docker compose --file deploy/compose.yaml up --build
name: monai-triton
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

# NVIDIA's server with models/ inside. From the checkout's root:
#
#   ./download_model_repo.sh && make env TRITON=26.07
#   docker build --file deploy/Dockerfile --build-arg TRITON=26.07 --tag monai-triton:26.07 .
ARG TRITON=26.07
FROM nvcr.io/nvidia/tritonserver:${TRITON}-py3
ARG TRITON
ENV TRITON_RELEASE=${TRITON}

# The client, for `monai-triton probe`. The models do not see it: they run in their own archive.
COPY LICENSE README.md pyproject.toml /src/
COPY client /src/client
COPY env /src/env
COPY server /src/server
RUN PIP_BREAK_SYSTEM_PACKAGES=1 pip install --no-cache-dir --ignore-installed /src

COPY deploy/serve.sh /usr/local/bin/serve-models
COPY models /models
RUN serve-models --check

EXPOSE 8000 8001 8002
HEALTHCHECK --interval=30s --timeout=40s --start-period=10m CMD ["monai-triton", "probe"]
CMD ["serve-models"]

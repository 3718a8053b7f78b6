# NVIDIA's server with models/ inside. From the checkout's root:
#
#   ./download_model_repo.sh && make env TRITON=26.07
#   docker build --file deploy/Dockerfile --build-arg TRITON=26.07 --tag monai-triton:26.07 .
ARG TRITON=26.07
FROM nvcr.io/nvidia/tritonserver:${TRITON}-py3
ARG TRITON
ENV TRITON_RELEASE=${TRITON}

# It names DALI's folder, whose NumPy the models would take in place of their archive's.
ENV PYTHONPATH=""

# The client, for `probe`, `gateway` and `receive`, in a folder of its own: the image's packages stay
# as they are.
COPY LICENSE README.md pyproject.toml /src/
COPY client /src/client
COPY env /src/env
COPY server /src/server
RUN python3 -m venv --without-pip /opt/monai-triton \
  && PIP_CONSTRAINT="" python3 -m pip --python /opt/monai-triton/bin/python install --no-cache-dir '/src[gateway,node]' \
  && ln -s /opt/monai-triton/bin/monai-triton /opt/monai-triton/bin/monai-triton-server /usr/local/bin/

COPY deploy/serve.sh /usr/local/bin/serve-models
COPY models /models
RUN serve-models --check

EXPOSE 8000 8001 8002
HEALTHCHECK --interval=30s --timeout=40s --start-period=10m CMD ["monai-triton", "probe"]
CMD ["serve-models"]

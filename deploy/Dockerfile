# Build from the repository's root:
#   docker build -f deploy/Dockerfile --target router -t pdserve-router .
#   docker build -f deploy/Dockerfile --target worker -t pdserve-worker .

FROM python:3.12-slim AS wheel
COPY pyproject.toml README.md /src/
COPY proto /src/proto
COPY engine /src/engine
COPY servicer /src/servicer
RUN pip wheel --no-deps --wheel-dir /wheel /src

# No torch, no vLLM, no model.
FROM python:3.12-slim AS router
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir /wheel/*.whl
USER 10001
EXPOSE 8000 50051 9090
ENTRYPOINT ["pdserve"]

# Triton, torch.compile and DeepGEMM compile for one model on one kind of GPU, which a build does not have. To carry
# their output too, copy /var/cache/kernels out of a worker that has served, and build again with
# `--build-context kernels=THAT_FOLDER`.
FROM scratch AS kernels

# The toolkit, of torch's CUDA release, and Python's headers are for whatever the image does not carry.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS worker
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-dev python3-venv libnuma1 libibverbs1 ibverbs-providers librdmacm1t64 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home pdserve \
    && python3 -m venv /opt/pdserve
ENV PATH=/opt/pdserve/bin:$PATH

# As a constraint, the lock fixes every version and hash, and its test tools are left out.
COPY pyproject.toml requirements/cuda.txt requirements/uv.txt /src/
RUN pip install --no-cache-dir -r /src/uv.txt \
    && uv pip install --python /opt/pdserve/bin/python --no-cache --compile-bytecode --require-hashes \
        -r /src/pyproject.toml --extra cuda --constraints /src/cuda.txt

# FlashInfer publishes its prebuilt kernels on an index of its own, so they are not in the lock. This command takes
# those of the installed FlashInfer and CUDA, for every GPU. `--build-arg FLASHINFER_FLAGS="--sm sm90a"` takes fewer.
ARG FLASHINFER_FLAGS=""
RUN PIP_NO_CACHE_DIR=1 python -m flashinfer download-kernels $FLASHINFER_FLAGS

RUN --mount=from=kernels,target=/kernels mkdir /var/cache/kernels \
    && cp -a /kernels/. /var/cache/kernels \
    && chown -R pdserve: /var/cache/kernels
# With FLASHINFER_NO_DOWNLOAD, a missing kernel is an error that names it, not a wait for a closed network.
ENV FLASHINFER_NO_DOWNLOAD=1 \
    FLASHINFER_WORKSPACE_BASE=/var/cache/kernels/flashinfer \
    TORCHINDUCTOR_CACHE_DIR=/var/cache/kernels/inductor \
    TRITON_CACHE_DIR=/var/cache/kernels/triton \
    VLLM_CACHE_ROOT=/var/cache/kernels/vllm

RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir --no-deps /wheel/*.whl
# The manifests' rdma component starts as root and then changes user, which would leave it with root's home.
ENV HOME=/home/pdserve
USER 10001
EXPOSE 9000 5600 9090
ENTRYPOINT ["pdserve"]

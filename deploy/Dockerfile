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

# vLLM compiles kernels as it starts, so the worker needs the CUDA toolkit and a C compiler.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS worker
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-dev python3-venv libnuma1 libibverbs1 ibverbs-providers librdmacm1t64 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home pdserve
RUN --mount=from=wheel,source=/wheel,target=/wheel python3 -m venv /opt/pdserve \
    && /opt/pdserve/bin/pip install --no-cache-dir "$(echo /wheel/*.whl)[cuda]"
ENV PATH=/opt/pdserve/bin:$PATH
USER 10001
EXPOSE 9000 5600 9090
ENTRYPOINT ["pdserve"]

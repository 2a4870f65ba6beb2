# docker build -t convserve .
# docker run --gpus all -p 8000:8000 -v convserve:/cache convserve
#
# docs/operations.md describes the two arguments, BASE and MODEL, and the two optional secrets.
ARG BASE=python:3.11-slim

FROM $BASE AS build
ENV PATH=/opt/convserve/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 HF_HUB_DISABLE_TELEMETRY=1
WORKDIR /source

# A compiler for the host's resize, in this stage only. The Python headers are for a base with Debian's own Python.
RUN --mount=type=secret,id=environment --mount=type=secret,id=certificates \
    set -ae; [ ! -s /run/secrets/environment ] || . /run/secrets/environment; \
    command -v gcc || { apt-get update -qq; apt-get install -qq --no-install-recommends gcc libc6-dev libpython3-dev; }

# The dependencies come first, so that a change in our code does not fetch them again.
# CuPy's sorting and debug symbols, NVRTC's second build and onnxruntime's C library are 300 MB that we never load.
COPY pyproject.toml constraints.txt ./
RUN --mount=type=secret,id=environment --mount=type=secret,id=certificates \
    set -ae; [ ! -s /run/secrets/environment ] || . /run/secrets/environment; \
    python3 -m venv /opt/convserve; \
    python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; print(*project["dependencies"], *(extras := project["optional-dependencies"])["ocr"], *extras["otel"], sep="\n")' \
        > requirements.txt; \
    pip install --only-binary :all: --constraint constraints.txt --requirement requirements.txt; \
    cd /opt/convserve/lib/python*/site-packages; \
    rm cupy/cuda/thrust.*.so nvidia/cuda_nvrtc/lib/*.alt.so* onnxruntime/capi/libonnxruntime.so.*; \
    find cupy cupy_backends cupyx -name '*.so' -exec strip --strip-debug {} +

# The import fails the build if the resize did not compile, which pip would pass over.
COPY . .
RUN --mount=type=secret,id=environment --mount=type=secret,id=certificates \
    set -ae; [ ! -s /run/secrets/environment ] || . /run/secrets/environment; \
    pip install --no-deps .; \
    python -I -c 'import convserve.engine.resizing._native'; \
    pip uninstall --yes pip setuptools; \
    mkdir -p /extra/opt/hub; \
    install -d -o 65532 -g 0 -m 775 /extra/cache

# Reading a model fetches the files that it needs and no others, and fails the build if we cannot serve it.
ARG MODEL
RUN --mount=type=secret,id=environment --mount=type=secret,id=certificates \
    set -ae; [ ! -s /run/secrets/environment ] || . /run/secrets/environment; \
    for model in $MODEL; do HF_HUB_CACHE=/extra/opt/hub convserve summary "${model#*=}" > /dev/null; done; \
    chmod -R a+rX /extra/opt/hub


FROM $BASE
COPY --from=build /opt/convserve /opt/convserve
COPY --from=build /extra /

# Everything that the process writes goes to /cache, so the rest can be read-only.
# OpenBLAS would start a thread for each of the node's cores, whatever the container's limit.
# The hub's client would report its use to its makers.
ENV PATH=/opt/convserve/bin:$PATH \
    HOME=/cache XDG_CACHE_HOME=/cache TMPDIR=/cache \
    OPENBLAS_NUM_THREADS=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    CONVSERVE_HOST=0.0.0.0 \
    NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility NVIDIA_REQUIRE_CUDA="cuda>=12.0"

# A baked model lies outside /cache, where a volume would hide it.
ARG MODEL
ARG BAKED_HUB=${MODEL:+/opt/hub}
ENV CONVSERVE_MODELS=$MODEL HF_HUB_OFFLINE=${MODEL:+1} HF_HUB_CACHE=${BAKED_HUB:-/cache/huggingface/hub}

# Kubernetes can verify runAsNonRoot only for a number.
USER 65532:65532
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=20m CMD ["python", "-IS", "-c", "import http.client, os; server = http.client.HTTPConnection('127.0.0.1', os.getenv('CONVSERVE_PORT') or 8000); server.request('GET', '/v2/health/ready'); raise SystemExit(server.getresponse().status != 200)"]
ENTRYPOINT ["convserve"]
CMD ["serve"]

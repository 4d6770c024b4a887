# From the repository's root: docker build -f docker/Dockerfile --target cpu -t octavo:cpu .

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1


FROM base AS wheel
# Debian drops a version from its archive with each update, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
ENV PATH=/build/tools/bin:$PATH
COPY constraints.txt /build/
# hadolint ignore=DL3013
RUN python -m venv /build/tools \
    && /build/tools/bin/pip install --constraint /build/constraints.txt scikit-build-core nanobind cmake ninja
COPY . /build/source
RUN pip wheel --no-build-isolation --no-deps --wheel-dir /build/wheel /build/source


FROM base AS cpu-packages
# The usual index has only the CUDA build of torch, which is several GB larger.
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /build/
RUN python -m venv /opt/octavo \
    && /opt/octavo/bin/pip install --constraint /build/constraints.txt --no-deps --index-url "$TORCH_CPU_INDEX" torch
COPY --from=wheel /build/wheel /build/wheel
# An install without kernels, or with the wrong torch, would succeed. An image must not.
RUN /opt/octavo/bin/pip install --constraint /build/constraints.txt /build/wheel/*.whl \
    && /opt/octavo/bin/python -P -c "import engine.kernels.cpu._native, torch; assert torch.version.cuda is None"


# torch brings CUDA's libraries and the host brings the driver, so this needs no base image of NVIDIA's.
FROM base AS cuda-packages
COPY constraints.txt /build/
COPY --from=wheel /build/wheel /build/wheel
RUN python -m venv /opt/octavo \
    && /opt/octavo/bin/pip install --constraint /build/constraints.txt "$(echo /build/wheel/*.whl)[cuda]" \
    && /opt/octavo/bin/python -P -c "import engine.kernels.cpu._native, torch, triton; assert torch.version.cuda"


FROM base AS runtime
# A new volume takes the owner of the folder that it covers.
RUN useradd --uid 10001 --user-group --create-home octavo && install -d -o octavo -g octavo /models \
    && install -d -o octavo -g octavo -m 700 /data
ENV PATH=/opt/octavo/bin:$PATH HF_HOME=/models XDG_CACHE_HOME=/models/cache OCTAVO_HOST=0.0.0.0
WORKDIR /home/octavo
EXPOSE 8000
# The start period covers the first download, and ends at the first success. http.client ignores any proxy.
HEALTHCHECK --start-period=30m --interval=15s --timeout=10s --retries=4 \
    CMD ["python", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ.get('OCTAVO_PORT') or 8000)); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]
# No shell stands in between, so SIGTERM reaches the server and starts its drain.
ENTRYPOINT ["octavo"]
CMD ["serve"]


FROM runtime AS cuda
# Triton compiles its launcher with a C compiler at run time, so this image cannot do without one.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility TRITON_CACHE_DIR=/models/triton
COPY --from=cuda-packages /opt/octavo /opt/octavo
USER 10001:10001


# Last, so that it is the default target.
FROM runtime AS cpu
COPY --from=cpu-packages /opt/octavo /opt/octavo
USER 10001:10001

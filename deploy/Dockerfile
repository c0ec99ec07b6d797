# One image for both roles. From the repository's root:
#   CPU:   docker build -f deploy/Dockerfile -t attune:cpu .
#   CUDA:  docker build -f deploy/Dockerfile -t attune:cuda --build-arg TORCH_INDEX= .
# PyPI's torch bundles the CUDA libraries, so the host needs only a driver and NVIDIA's container toolkit.

FROM python:3.11-slim-bookworm AS wheels
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY . /src
RUN sh /src/deploy/collect-wheels.sh /wheels

FROM python:3.11-slim-bookworm
RUN --mount=from=wheels,source=/wheels,target=/wheels \
    python3 -m venv /opt/attune \
    && /opt/attune/bin/pip install --no-cache-dir --no-index --find-links /wheels attune-mri
RUN useradd --uid 10001 --user-group --home-dir /var/lib/attune --shell /usr/sbin/nologin attune \
    && install -d -o 10001 -g 10001 -m 700 /var/lib/attune
ENV PATH=/opt/attune/bin:$PATH HOME=/var/lib/attune
USER 10001:10001
WORKDIR /var/lib/attune
VOLUME /var/lib/attune
EXPOSE 8443
HEALTHCHECK --interval=30s --start-period=60s CMD attune status || attune-site status
CMD ["attune", "serve"]

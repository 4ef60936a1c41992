FROM python:3.11-slim-bookworm AS base
RUN useradd --uid 10001 --user-group --create-home tunery \
    && install -d -o tunery -g tunery /data /tmp/tunery-cores
# For a worker that builds for NVIDIA's GPUs: --build-arg EXTRAS=--extra=cuda. nvcc needs g++.
ARG EXTRAS=
RUN case "$EXTRAS" in *cuda*) apt-get update \
    && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*;; esac

FROM base AS tools
WORKDIR /src
COPY requirements.lock ./
RUN python -m venv /opt/tools \
    && /opt/tools/bin/pip install --constraint requirements.lock uv py-rattler

FROM tools AS build
ARG EXTRAS=
ARG UV_COMPILE_BYTECODE=1
COPY pyproject.toml ./
RUN python -m venv --without-pip /opt/tunery \
    && /opt/tools/bin/uv pip install --python /opt/tunery --constraint requirements.lock \
        --requirements pyproject.toml $EXTRAS
COPY . ./
RUN /opt/tools/bin/uv pip install --python /opt/tunery --build-constraint requirements.lock \
    --no-deps .

# MinIO's makers have withdrawn their images, so compose.yaml runs conda-forge's build.
FROM tools AS minio-build
COPY scripts/install_servers.py ./
RUN /opt/tools/bin/python install_servers.py /opt/minio minio-server

FROM base AS minio
COPY --from=minio-build /opt/minio /opt/minio
ENV PATH=/opt/minio/bin:$PATH MINIO_UPDATE=off MINIO_BROWSER=off
USER 10001
HEALTHCHECK --interval=5s CMD ["python", "-P", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9000/minio/health/cluster')"]
# A folder is a bucket. With no password, MinIO would take a well-known one.
CMD ["sh", "-c", ": ${MINIO_ROOT_PASSWORD:?} && mkdir -p /data/tunery && exec minio server --address=0.0.0.0:9000 /data"]

FROM base
COPY --from=build /opt/tunery /opt/tunery
ENV PATH=/opt/tunery/bin:$PATH TUNERY_HOME=/data
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=30s --timeout=10s CMD ["python", "-P", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
ENTRYPOINT ["tunery"]
CMD ["serve", "--host=0.0.0.0", "--port=8000"]

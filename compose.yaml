# The whole service on one machine. docs/operating.md has the first steps: passwords and a token.
name: tunery

x-tunery: &tunery
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  environment:
    TUNERY_DATABASE_URL: postgresql://tunery:${POSTGRES_PASSWORD}@postgres:5432/tunery
    TUNERY_BROKER_URL: redis://redis:6379/0
    TUNERY_STORAGE_URL: s3://tunery
    TUNERY_PUBLIC_URL: ${PUBLIC_URL:-}
    TUNERY_S3_ENDPOINT: http://minio:9000
    TUNERY_S3_PUBLIC_ENDPOINT: ${S3_PUBLIC_ENDPOINT:-http://127.0.0.1:9000}
    AWS_ACCESS_KEY_ID: tunery
    AWS_SECRET_ACCESS_KEY: ${MINIO_PASSWORD}
    AWS_DEFAULT_REGION: us-east-1
    AWS_EC2_METADATA_DISABLED: "true"
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}
    minio: {condition: service_healthy}

services:
  api:
    <<: *tunery
    command: [serve, --host=0.0.0.0, --port=8000, --workers=0]
    ports: ["${LISTEN_ADDRESS:-127.0.0.1}:8000:8000"]

  worker:
    <<: *tunery
    command: [worker]
    # It has no port. The API's `tunery_workers` metric counts the live ones.
    healthcheck: {disable: true}
    # Several workers take turns on the machine's cores through this.
    volumes: ["cores:/tmp/tunery-cores"]

  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: tunery
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tunery]
      interval: 5s

  redis:
    image: redis:8
    restart: unless-stopped
    # It holds nothing that the database does not.
    command: [redis-server, --save, ""]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

  minio:
    build: {context: ., target: minio}
    restart: unless-stopped
    environment:
      MINIO_ROOT_USER: tunery
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD}
    ports: ["${LISTEN_ADDRESS:-127.0.0.1}:9000:9000"]
    volumes: ["minio:/data"]

volumes:
  cores:
  minio:
  postgres:

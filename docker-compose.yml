# The API, PostgreSQL, Redis and a CPU worker. The profile `gpu` adds a GPU worker,
# and the profile `s3` a bucket.
# `make up` makes their secrets and starts them. See docs/how-to/service.md.
name: badbatch

x-queue: &queue
  BADBATCH_WORKER_TOKEN: ${BADBATCH_WORKER_TOKEN:?set it in .env}
  BADBATCH_BROKER_URL: redis://:${BADBATCH_REDIS_PASSWORD:?set it in .env}@redis:6379/0
  BADBATCH_LOG_FORMAT: json

x-bucket-keys: &bucket-keys
  AWS_ACCESS_KEY_ID: badbatch
  AWS_SECRET_ACCESS_KEY: ${BADBATCH_S3_PASSWORD:-}

x-versions: &versions
  PYTHON: ${PYTHON:-3.11}
  TORCH: ${TORCH:-torch==2.13.0}
  TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}

x-badbatch: &badbatch
  init: true
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *badbatch
  environment:
    <<: *queue
    BADBATCH_HEALTH_FILE: /tmp/badbatch-healthy
  volumes: [/tmp]  # for a job's files, which may be too large for memory
  networks: [jobs]
  pids_limit: 2048
  stop_grace_period: 30s
  depends_on:
    api: {condition: service_healthy}
  healthcheck:
    test: [CMD-SHELL, 'find "$$BADBATCH_HEALTH_FILE" -mmin -1 | grep -q .']
    interval: 20s
    start_period: 60s

services:
  api:
    <<: *badbatch
    build: {context: ., dockerfile: Dockerfile, target: api, args: *versions}
    command: [serve, --host, 0.0.0.0, --data, /data, --workers, "0"]
    environment:
      <<: [*queue, *bucket-keys]
      BADBATCH_TOKEN: ${BADBATCH_TOKEN:?set it in .env}
      BADBATCH_DATABASE_URL: postgresql://badbatch:${BADBATCH_POSTGRES_PASSWORD:?set it in .env}@postgres:5432/badbatch
      BADBATCH_ALLOW_UNSANDBOXED: ${BADBATCH_ALLOW_UNSANDBOXED:-0}
      BADBATCH_STORAGE_URL: ${BADBATCH_STORAGE_URL:-}
      AWS_ENDPOINT_URL: http://s3:8333
    ports: ["${BADBATCH_PUBLISH:-127.0.0.1}:${BADBATCH_PORT:-8000}:8000"]
    volumes: ["data:/data"]
    tmpfs: [/tmp]
    networks: [outside, jobs, store]
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
      s3: {condition: service_healthy, required: false}
    healthcheck:
      # As one string, since podman would split an argument at its spaces.
      test: python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"
      interval: 10s
      start_period: 20s

  postgres:
    image: postgres:16-alpine
    user: postgres
    environment:
      POSTGRES_USER: badbatch
      POSTGRES_PASSWORD: ${BADBATCH_POSTGRES_PASSWORD:?set it in .env}
    volumes: ["database:/var/lib/postgresql/data"]
    networks: [store]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, badbatch]
      interval: 5s

  # It needs no volume: the API announces again any job whose message is lost.
  redis:
    image: redis:7-alpine
    user: redis
    command: [redis-server, --save, "", --requirepass, "${BADBATCH_REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${BADBATCH_REDIS_PASSWORD:?set it in .env}
    networks: [jobs]
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s

  s3:
    image: chrislusf/seaweedfs:4.18
    profiles: [s3]
    user: seaweed
    entrypoint: [sh, -c]
    # Without a secret it would admit anyone. Its other ports ask for none, so they stay inside.
    command:
      - >-
        : "$${AWS_SECRET_ACCESS_KEY:?set BADBATCH_S3_PASSWORD in .env}";
        exec weed server -s3 -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3.ip.bind=0.0.0.0
        -s3.port.iceberg=0 -master.telemetry=false -master.raftHashicorp
        -master.volumeSizeLimitMB=1024 -volume.max=0 -volume.preStopSeconds=0
    environment: *bucket-keys
    volumes: ["bucket:/data"]
    networks: [store]
    restart: unless-stopped
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 30s

  worker:
    <<: *worker
    build: {context: ., dockerfile: Dockerfile, target: worker, args: *versions}
    command: [worker, --server, "http://api:8000", --device, cpu]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    restart: "on-failure:5"  # no restart cures an old driver, or a GPU that torch does not serve
    build:
      context: .
      dockerfile: Dockerfile.gpu
      args:
        <<: *versions
        TORCH_INDEX_URL: ${GPU_TORCH_INDEX_URL-${TORCH_INDEX_URL:-}}
    command: [worker, --server, "http://api:8000", --device, "cuda:0"]
    deploy:
      resources:
        limits: {pids: 2048}
        reservations:
          devices: [{driver: nvidia, device_ids: ["${BADBATCH_GPU:-0}"], capabilities: [gpu]}]

# Workers reach the API and Redis, and not the database, the bucket or the internet.
networks:
  outside:
  jobs: {internal: true}
  store: {internal: true}

volumes:
  data:
  database:
  bucket:

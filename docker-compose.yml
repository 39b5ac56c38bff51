# The API, Redis and a CPU worker. The profile `gpu` adds a GPU worker. See docs/service.md.
name: badbatch

x-queue: &queue
  BADBATCH_WORKER_TOKEN: ${BADBATCH_WORKER_TOKEN:?set it in .env}
  BADBATCH_BROKER_URL: redis://:${BADBATCH_REDIS_PASSWORD:?set it in .env}@redis:6379/0

x-badbatch: &badbatch
  build: {context: ., dockerfile: Dockerfile}
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *badbatch
  environment: *queue
  depends_on:
    api: {condition: service_healthy}

services:
  api:
    <<: *badbatch
    command: [serve, --host, 0.0.0.0, --data, /data, --workers, "0"]
    environment:
      <<: *queue
      BADBATCH_TOKEN: ${BADBATCH_TOKEN:?set it in .env}
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["data:/data"]
    depends_on:
      redis: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 10s
      start_period: 20s

  # It needs no volume: the API announces again any job whose message is lost.
  redis:
    image: redis:7-alpine
    command: [redis-server, --save, "", --requirepass, "${BADBATCH_REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${BADBATCH_REDIS_PASSWORD:?set it in .env}
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s

  worker:
    <<: *worker
    command: [worker, --server, "http://api:8000", --device, cpu]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: {context: ., dockerfile: Dockerfile.gpu}
    command: [worker, --server, "http://api:8000", --device, cuda]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

volumes:
  data:

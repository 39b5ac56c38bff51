# All that the tests change in docker-compose.yml.

# The host may reach its package index in a way that a container's own network does not.
x-build: &build
  build: {network: host}

services:
  api: *build
  worker: *build
  gpu-worker:
    <<: *build
    deploy: {resources: {reservations: !reset null}}  # its GPU is simulated

# Publishes Redis, which has a password, for workers on other hosts. See docs/how-to/service.md.
services:
  redis:
    ports: ["${BADBATCH_PUBLISH:?set it in .env to the address that workers connect to}:6379:6379"]
    networks: [outside, jobs]

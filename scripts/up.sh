#!/usr/bin/env bash
# Starts the services of docker-compose.yml, and waits until they are healthy.
# Each secret that .env lacks is made first. Arguments go to `docker compose`, as in `--profile gpu`.
set -euo pipefail
cd "$(dirname "$0")/.."

if docker compose version >/dev/null 2>&1; then
    compose=(docker compose)
elif command -v docker-compose >/dev/null; then
    compose=(docker-compose)
else
    echo "Docker Compose is not installed. Install Docker with its Compose plugin." >&2
    exit 2
fi

touch .env
chmod go= .env
for name in BADBATCH_{TOKEN,WORKER_TOKEN,REDIS_PASSWORD,POSTGRES_PASSWORD,S3_PASSWORD}; do
    if ! grep -Eq "^\s*(export\s+)?$name\s*[=:]\s*\S" .env && [[ -z ${!name:-} ]]; then
        [[ -z $(tail -c 1 .env) ]] || echo >>.env # the last line had no end
        echo "$name=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')" >>.env
        echo "Wrote a new $name to .env."
    fi
done

"${compose[@]}" "$@" up --build --wait
echo "badbatch is at http://$("${compose[@]}" "$@" port api 8000). Its token is BADBATCH_TOKEN, in .env."

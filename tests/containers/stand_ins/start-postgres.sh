#!/usr/bin/env bash
# On an empty volume, makes POSTGRES_USER and a database of that name. Then serves.
set -euo pipefail

if [[ ! -e $PGDATA/PG_VERSION ]]; then
    initdb --username "$POSTGRES_USER" --pwfile <(echo "$POSTGRES_PASSWORD") --encoding UTF8
    echo "host all all all scram-sha-256" >>"$PGDATA/pg_hba.conf"
    postgres --single postgres <<<"CREATE DATABASE $POSTGRES_USER"
fi
exec postgres -c listen_addresses='*'

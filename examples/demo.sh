#!/usr/bin/env bash
# Starts the service, POSTs a failing batch, polls, downloads the pytest file and runs it.
# It needs curl, and badbatch's environment on PATH. `make demo` sets that up.
set -euo pipefail

examples=$(cd "$(dirname "$0")" && pwd)
out=badbatch-out/demo
scratch=$(mktemp -d)

step() { printf '\n== %s\n' "$1"; }
api() { curl -fsS --noproxy '*' -H "Authorization: Bearer $BADBATCH_TOKEN" "$url$1" "${@:2}"; }
field() { python -c 'import json, sys; print(json.load(sys.stdin)[sys.argv[1]])' "$1" <<<"$job"; }

# Waits for a line of the service's log. It fails if the service or its worker has ended.
await() {
    until grep -q "$1" "$scratch/log"; do
        kill -0 "$server" 2>/dev/null || return 1
        if grep -q 'ended with status' "$scratch/log"; then return 1; fi
        sleep 0.1
    done
}

# Stops the service. If the demo failed, the service's log usually says why.
finish() {
    local status=$?
    kill "$server" 2>/dev/null && wait "$server" || true
    if ((status)); then
        printf '\nThe demo failed. The service said:\n' >&2
        cat "$scratch/log" >&2
    fi
    rm -rf "$scratch"
}

step "Start the service"
unset BADBATCH_BROKER_URL BADBATCH_LOG_FORMAT
BADBATCH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(24))')
export BADBATCH_TOKEN
touch "$scratch/log"
badbatch serve --port 0 --data "$scratch/data" >>"$scratch/log" 2>&1 &
server=$!
trap finish EXIT
await 'takes jobs'
url=$(grep -om1 'http://[0-9.:]*' "$scratch/log")
echo "$url, with a worker on $(grep 'takes jobs' "$scratch/log" | grep -oE 'cpu|cuda:[0-9]+')"
sed -n 's/.* WARNING /Warning: /p' "$scratch/log"

step "POST a failing batch, with its model"
python "$examples/save_bundle.py" "$scratch/bundle.pt"
job=$(api /v1/jobs -F "bundle=@\"$scratch/bundle.pt\"" -F "code=@\"$examples/tagger.py\"")
id=$(field id)

step "Poll job $id"
while status=$(field status) && echo "$status" && [[ $status =~ queued|running ]]; do
    job=$(api "/v1/jobs/$id?wait=30")
done
[[ $status == "done" ]] || { field error >&2; exit 1; }

step "Download the result to $out"
mkdir -p "$out"
for name in report.md test_reproducer.py; do
    api "/v1/jobs/$id/files/$name" -o "$out/$name"
done
cat "$out/report.md"

step "Run the pytest file, which passes while the failure reproduces"
cd "$out"
python -m pytest -v -c /dev/null --rootdir . test_reproducer.py

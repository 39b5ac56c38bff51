#!/usr/bin/env bash
# Runs `make test-gpu-here` as on a stock image with no network, but over the simulator. Needs root.
#
#     test-gpu-kit.sh SIMULATED_ENVIRONMENT
set -euo pipefail
cd "$(dirname "$0")/.."

stock=$(mktemp -d "$PWD/.venv-stock-XXXX") # hard links need the same file system
trap 'rm -rf "$stock"' EXIT
cp -al "$1"/. "$stock"
"$stock/bin/python" tests/gpu/stock_image.py

unshare --net sh -c 'ip link set lo up && exec make test-gpu-here "$@"' - \
    PYTHON="$stock/bin/python" GPU_RESULTS="$stock/results.jsonl"

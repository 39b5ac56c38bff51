#!/usr/bin/env bash
# Runs tests/gpu/checks.py with the torch that PYTHON has, and no network.
#
#     test-gpu-here.sh PYTHON KIT RESULTS
#
# badbatch and the wheels of KIT go into a temporary environment that borrows the packages of
# PYTHON, so the host's own stay as they are.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1 kit=$2 results=$3

fail() { echo "$1" >&2 && exit 2; }
pip=$(compgen -G "$kit/pip-*.whl" | tail -1) ||
    fail "$kit has no wheels. Run \`make gpu-kit\` where there is a network, and copy $kit here."

environment=$(mktemp -d)
trap 'rm -rf "$environment"' EXIT
"$python" -m venv --without-pip "$environment"

# `--system-site-packages` would miss them if PYTHON is itself in a virtual environment.
"$python" - >"$(echo "$environment"/lib/python*/site-packages)/borrowed.pth" <<'PYTHON'
import site, sys
for folder in sys.path:
    if folder.endswith(("site-packages", "dist-packages")):
        print(f"import site; site.addsitedir({folder!r})")
PYTHON
export PATH="$environment/bin:$PATH:/usr/local/cuda/bin" # the last, for compute-sanitizer

install() { PIP_CONFIG_FILE=/dev/null python "$pip/pip" --isolated install --quiet --no-index "$@"; }
{
    python scripts/requirements.py --without psycopg s3fs >"$environment/requirements.txt" &&
        install --find-links "$kit" --requirement "$environment/requirements.txt" hatchling hypothesis &&
        install --no-deps --no-build-isolation .
} || fail "$python needs torch, NumPy and safetensors, and a kit for its version. Name another \
with PYTHON=, or run \`make gpu-kit KIT_PYTHONS=$(python -c 'import sys; print(*sys.version_info[:2], sep=".")')\`."

python tests/gpu/checks.py "$results" --seconds $((520 - SECONDS))

#!/usr/bin/env bash
# Runs the core tests with the oldest releases that the README names. Arguments go to pytest, and
# replace the list of tests. It needs micromamba: PyPI has this torch only with 5 GB of CUDA.
set -euo pipefail
cd "$(dirname "$0")/../.."

PYTHON=3.10 TORCH=2.6 TRITON=3.2
env=$PWD/.venv-oldest

if ! [[ $env/.ready -nt pyproject.toml && $env/.ready -nt tests/oldest/run.sh ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "This needs micromamba, to install Python $PYTHON and torch $TORCH from conda-forge." >&2
        exit 2
    fi
    rm -rf "$env"
    micromamba create --yes --quiet --prefix "$env" --override-channels --channel conda-forge \
        "python=$PYTHON" "pytorch=$TORCH.*=cpu*" pip
    "$env/bin/pip" install --quiet --disable-pip-version-check --root-user-action ignore \
        "torch==$TORCH.*" "triton==$TRITON.*" -e ".[server]" \
        accelerate expecttest hypothesis pandas pyarrow pytest-xdist torch_geometric transformers
    touch "$env/.ready"
fi

export CONDA_PREFIX=$env # Inductor in this build looks for headers there
(($#)) || mapfile -t tests < <(grep -v '^#' tests/oldest/core.txt)
"$env/bin/python" -m compileall -q reproducers api worker
exec "$env/bin/pytest" -n 2 --dist worksteal "${tests[@]}" "$@"

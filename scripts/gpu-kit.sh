#!/usr/bin/env bash
# Fills the folder KIT with the wheels that `make test-gpu-here` needs and a stock PyTorch image
# lacks, for x86-64 Linux and each of these Pythons.
#
#     gpu-kit.sh KIT 3.11 3.12
set -euo pipefail
cd "$(dirname "$0")/.."
kit=$1
shift

# Such an image has the first three, and the service needs the others only for PostgreSQL and S3.
requirements=$(python scripts/requirements.py --without torch numpy safetensors psycopg s3fs)
tools=(pip hatchling hypothesis)
platforms=(--platform=manylinux{2014,_2_17,_2_24,_2_28}_x86_64)

mkdir -p "$kit"
rm -f "$kit"/*.whl
for version in "$@"; do
    python -m pip download -qq --dest "$kit" --only-binary :all: "${platforms[@]}" \
        --python-version "$version" --requirement <(echo "$requirements") "${tools[@]}"
done
echo "$kit holds $(du -m --apparent-size "$kit" | cut -f1) MB of wheels, for Python $*."

#!/bin/sh
# Runs `pip install` with these arguments, and keeps the build of torch that is installed.
# Left alone, pip would replace it to suit a package such as torchvision.
set -eu

pin=$(mktemp)
trap 'rm "$pin"' EXIT
pip list --format freeze | grep '^torch==' >"$pin"

# The index of a build of torch also has the builds of torchvision and the like that match it.
pip install --constraint "$pin" ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"} "$@" || {
    echo "Could not install $* beside $(cat "$pin")." >&2
    echo "If a package needs another torch, set TORCH to that, or list a release that fits." >&2
    exit 1
}

"""One plain run: start Python, load a bundle, replay it once. Prints whether it failed.

With a second argument, it is one trial of the peer: JSON pairs of an axis and the indices to keep.
"""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "cases"))


def main() -> None:
    bundle = torch.load(sys.argv[1], weights_only=False)
    inputs = bundle["inputs"]
    parts = dict(inputs if isinstance(inputs, dict) else enumerate(inputs))
    fields = parts[0] if isinstance(parts.get(0), Mapping) else parts
    for dims, kept in json.loads(sys.argv[2]) if sys.argv[2:] else ():
        for key, dim in dims:
            holder, key = (bundle, "targets") if key is None else (fields, key)
            holder[key] = holder[key].index_select(dim, torch.tensor(kept))
    if sys.argv[2:] and 2 in parts:  # the third part holds the lengths of the first
        parts[2] = torch.full_like(parts[2], len(parts[0]))
    try:
        model = bundle["model"]
        result = model(**parts) if isinstance(inputs, dict) else model(*parts.values())
        if "loss_fn" in bundle:
            bundle["loss_fn"](result, bundle["targets"])
    except IndexError:
        print("failed")


main()

"""Says what an axis counts, in the words of the batch's own fields: tokens, frames or positions."""

import re

from badbatch.batch.dependent_fields import integers
from badbatch.batch.layout import Layout
from badbatch.batch.padding import is_mask
from badbatch.batch.tree import Node

_TOKENS = re.compile(r"input_ids|^ids$|token(?!_type)|word|^(src|tgt|text|prompt)", re.IGNORECASE)
_FRAMES = re.compile(r"frame|mel|fbank|mfcc|spec|video|clip|input_features|feats", re.IGNORECASE)


def counted_along(layout: Layout, axis: int, count: int) -> str:
    """Returns "74 tokens", or "74 positions" where nothing shows what they are."""
    name = layout.axes[axis].name
    leaves = [layout.nodes[dim.paths[0]] for dim in layout.axes[axis].dims]
    if name.endswith("length") and any(map(_may_be_tokens, leaves)):
        unit = "tokens"
    elif name.endswith("length") and any(_FRAMES.search(leaf.name) for leaf in leaves):
        unit = "frames"
    else:
        unit = "positions"
    return f"{count} {unit}" + ("" if name == "length" else f" along {name}")


def holds_tokens(leaf: Node) -> bool:
    return bool(_TOKENS.search(leaf.name))


def _may_be_tokens(leaf: Node) -> bool:
    """Whole numbers along a sequence are tokens, unless their field is called something else."""
    is_ids = len(leaf.shape) <= 2 and integers(leaf) is not None and not is_mask(leaf)
    return is_ids and (holds_tokens(leaf) or not (leaf.name or leaf.is_target))

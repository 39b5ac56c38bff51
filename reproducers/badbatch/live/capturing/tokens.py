"""Finds the script's tokenizer, and keeps the text of each token id in a batch."""

from collections.abc import Iterable
from types import FrameType
from typing import Any

import numpy as np

from badbatch.batch.dependent_fields import integers
from badbatch.batch.tree import Node
from badbatch.live.capturing.scopes import at_hand
from badbatch.live.capturing.ties import Pairs

MAX_PIECES = 50_000


def ids_among(pairs: Pairs) -> Node | None:
    """Returns the step's leaf that the loader calls `input_ids`, as tokenizers do."""
    named = (leaf for leaf, twin in pairs if "input_ids" in (leaf.name, twin.name))
    return next((leaf for leaf in named if integers(leaf) is not None), None)


def pieces(ids: Node, frames: Iterable[FrameType]) -> dict[str, str]:
    """Returns the text that each id adds. It is empty if the tokenizers at hand disagree."""
    distinct = np.unique(np.asarray(ids.numbers()))[:MAX_PIECES].tolist()
    found = [_pieces(tokenizer, distinct) for tokenizer in at_hand(frames, _is_tokenizer)]
    return found[0] if found and all(each == found[0] for each in found) else {}


def _is_tokenizer(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "decode") and hasattr(kind, "convert_ids_to_tokens")


def _pieces(tokenizer: Any, ids: list[int]) -> dict[str, str]:
    # A token's leading space shows only after another token.
    anchor = tokenizer.encode("a", add_special_tokens=False)[:1]
    start, size = len(tokenizer.decode(anchor)), len(tokenizer)
    known = (each for each in ids if 0 <= each < size)
    return {str(each): tokenizer.decode([*anchor, each])[start:] for each in known}

"""Finds the script's tokenizer, and keeps the text of each token id in a batch."""

from collections.abc import Iterable
from types import FrameType

import numpy as np

from badbatch.batch.dependent_fields import integers
from badbatch.batch.tree import Node
from badbatch.integrations.transformers import is_tokenizer, token_texts
from badbatch.live.samples.ties import Pairs
from badbatch.live.scopes import at_hand

MAX_PIECES = 50_000


def ids_among(pairs: Pairs) -> Node | None:
    """Returns the step's leaf that the loader calls `input_ids`, as tokenizers do."""
    named = (leaf for leaf, twin in pairs if "input_ids" in (leaf.name, twin.name))
    return next((leaf for leaf in named if integers(leaf) is not None), None)


def pieces(ids: Node, frames: Iterable[FrameType]) -> dict[str, str]:
    """Returns the text that each id adds. It is empty if the tokenizers at hand disagree."""
    distinct = np.unique(np.asarray(ids.numbers()))[:MAX_PIECES].tolist()
    found = [token_texts(tokenizer, distinct) for tokenizer in at_hand(frames, is_tokenizer)]
    return found[0] if found and all(each == found[0] for each in found) else {}

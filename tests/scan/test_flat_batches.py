"""The short way to a batch's leaves gives what parsing gives, or nothing."""

import itertools
from collections import UserDict

import numpy as np
import torch

from badbatch.batch.tree import parse
from badbatch.live.scanning.flat_batches import FlatBatches

IDS, LABELS, PIXELS = torch.arange(6).view(2, 3), torch.arange(2), torch.ones(2, 3)
FLAT = [
    *(IDS, [IDS, LABELS], (IDS, LABELS), [IDS, IDS + 1], [IDS, PIXELS]),
    *({"a": IDS, "b": LABELS}, {"b": IDS, "a": LABELS}, UserDict(a=IDS, b=LABELS)),
]
OTHERS = [
    *([IDS, [LABELS]], [IDS, ["a", "b"]], {"a": IDS, "b": {"c": LABELS}}, [], [1, 2]),
    *([IDS, PIXELS.bfloat16()], [IDS, PIXELS.cfloat()], [IDS, PIXELS.to_sparse()]),
    [IDS, PIXELS.clone().requires_grad_()],
]


def leaves_of(batch):
    return [*parse({"batch": batch}).leaves()]


def test_a_batch_gets_its_own_leaves_whatever_came_before():
    for earlier, batch in itertools.product([*FLAT, *OTHERS], repeat=2):
        (flat := FlatBatches()).learn(earlier, leaves_of(earlier))
        if found := flat.leaves(batch):
            parsed = [(x.pattern, x.shape, x.numbers()) for x in leaves_of(batch)]
            np.testing.assert_equal([*map(tuple, found)], parsed)
        assert found or batch is not earlier or any(batch is each for each in OTHERS)

"""A batch of one long text holds an id past the table. Its only axis is not the batch axis."""

import torch
from torch import nn

ERROR = "index out of range"
CAUSE = "inputs[0, 300] is 100, and the table has 100 rows"
BLAME = "0"
SAYS = [r"\[0, 300\]", "Embedding"]  # "0 takes 0 to 99" names no layer
ROWS = [0]
KEEPS = [300]


def build() -> dict:
    torch.manual_seed(0)
    ids = torch.randint(0, 100, (1, 512))
    ids[0, 300] = 100
    return {"model": nn.Sequential(nn.Embedding(100, 4), nn.Linear(4, 2)), "inputs": ids}


def smallest() -> dict:
    bundle = build()
    return {**bundle, "inputs": bundle["inputs"][:, 300:301]}

"""A mixture of experts routes more tokens to one expert than its buffer holds.

One row repeats a token, at scattered places. Tokens of other rows reach that expert too, so the
first place that overflows is in a healthy row, and the routing depends on the weights.
"""

import torch
from torch import nn
from torch.nn import functional as F

ERROR = "index 32 is out of bounds"
CAUSE = "row 2 sends 36 tokens to one expert, which has 32 slots"
BLAME = "experts"
KEEPS = [2]


class Experts(nn.Module):
    def __init__(self, count, width):
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.weight = nn.Parameter(torch.randn(count, width, width))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        chosen = self.router(tokens).argmax(1)
        turns = F.one_hot(chosen, len(self.weight)).cumsum(0).gather(1, chosen[:, None])[:, 0] - 1
        slots = tokens.new_zeros(len(self.weight), 32, tokens.shape[1])
        slots[chosen, turns] = tokens
        return (slots @ self.weight)[chosen, turns].view_as(x)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(3000, 32)
        self.experts = Experts(64, 32)

    def forward(self, ids):
        return self.experts(self.words(ids))


def build():
    torch.manual_seed(0)
    ids = torch.randint(0, 3000, (6, 96))
    ids[2, torch.randperm(96)[:36]] = 77
    return {"model": Mixture(), "inputs": (ids,)}


def smallest():
    bundle = build()
    row = bundle["inputs"][0][2]
    return {**bundle, "inputs": (row[row == 77][None, :33],)}

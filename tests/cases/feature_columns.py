"""A ranking model has one table for each column of ids, and one id is too large for its column.

The same value is valid in other columns of the same array. The batch is a frozen dataclass of NumPy
arrays that checks itself, and it has as many columns and dense features as the history has steps.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

ERROR = "index out of range"
CAUSE = "ids[141, 2] is 700, and that column's table has 500 rows"
BLAME = "tables.2"
KEEPS = [141]

SIZES = (5000, 2000, 500, 900, 40, 3000)


@dataclass(frozen=True)
class Impressions:
    ids: np.ndarray
    dense: np.ndarray
    history: np.ndarray
    users: list
    pooling: str = "mean"

    def __post_init__(self):
        if not len(self.ids) == len(self.dense) == len(self.history) == len(self.users):
            raise ValueError("every field needs one entry for each impression")


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size, 8) for size in SIZES)
        self.head = nn.Linear(8 * 7 + 6, 1)

    def forward(self, batch):
        ids = torch.as_tensor(batch.ids).long()
        columns = [table(ids[:, number]) for number, table in enumerate(self.tables)]
        past = self.tables[0](torch.as_tensor(batch.history))
        past = past.mean(1) if batch.pooling == "mean" else past.sum(1)
        return self.head(torch.cat([*columns, past, torch.as_tensor(batch.dense)], dim=1))


def build():
    torch.manual_seed(0)
    chance = np.random.default_rng(0)
    ids = np.stack([chance.integers(0, size, 200) for size in SIZES], axis=1).astype(np.int32)
    ids[[4, 90], [0, 3]] = 700
    ids[141, 2] = 700
    dense = chance.normal(size=(200, 6)).astype(np.float32)
    users = [f"user {number}" for number in range(200)]
    return {
        "model": Ranker(),
        "inputs": Impressions(ids, dense, chance.integers(0, 5000, (200, 6)), users),
    }


def smallest():
    bundle = build()
    batch, row = bundle["inputs"], slice(141, 142)
    small = Impressions(batch.ids[row], batch.dense[row], batch.history[row, :1], batch.users[row])
    return {**bundle, "inputs": small}

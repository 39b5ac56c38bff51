"""A layer that runs on a few chosen tokens sizes its rotary table by their number alone.

Nearly every batch fails, and no token id is at fault. The index is a position that the router
picked, and the limit is an eighth of the length, so both move with every cut. One token always
passes, and two fail only if the router prefers the second.
"""

import torch
from torch import nn

ERROR = r"index \d+ is out of bounds for dimension 0"
CAUSE = "the rotary table is cut to the 16 chosen tokens, which keep positions up to 127"
BLAME = "block"
NEVER = [r"\] \(31\)"]  # a token that only happens to equal the position


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("turns", (torch.arange(2048)[:, None] * 0.5 ** torch.arange(32)).cos())
        self.mix = nn.Linear(32, 32)

    def table(self, length: int) -> torch.Tensor:
        return self.turns[:length]

    def forward(self, hidden: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.mix(hidden * self.table(hidden.shape[1])[positions])


class Depths(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.router, self.block = nn.Embedding(2000, 32), nn.Linear(32, 1), Block()

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        hidden = self.words(input_ids)
        quota = max(1, input_ids.shape[1] // 8)
        positions = self.router(hidden).squeeze(-1).topk(quota).indices.sort().values
        spread = positions[..., None].expand(-1, -1, 32)
        return hidden.scatter_add(1, spread, self.block(hidden.gather(1, spread), positions))


def build() -> dict:
    torch.manual_seed(0)
    return {"model": Depths(), "inputs": {"input_ids": torch.randint(0, 2000, (4, 128))}}


def smallest() -> dict:
    bundle = build()
    model, row = bundle["model"], bundle["inputs"]["input_ids"][0]
    start = int((model.router(model.words(row)).squeeze(-1).diff() > 0).nonzero()[0])
    return {**bundle, "inputs": {"input_ids": row[None, start : start + 2]}}


def fix(bundle: dict) -> None:
    block = bundle["model"].block
    block.table = lambda length: block.turns

"""One of twelve features counts its ten categories from 1, so an id of 10 is past its table.

The features come as TorchRec keeps them: one object with all ids in one tensor, feature after
feature, and one tensor of lengths that is features times rows long. A row is thus every 64th entry
of `lengths`, and twelve scattered runs of `values`. Only the labels have an axis of 64.
"""

from dataclasses import dataclass

import torch
from torch import nn

ERROR = r"Expected i < index_size|takes value 10 which is not in the valid range"
CAUSE = "row 26 of feature f6 holds 10, and its table has 10 rows"
BLAME = "tables.f6"
SAYS = [r"\b10\b", "f6"]
NEVER = ["another vocabulary"]
ROWS = [26]
SLACK = 2
KEEPS = [26]
SIZES = {
    f"f{n}": size for n, size in enumerate([900, 5000, 40, 300, 7, 2000, 10, 64, 120, 31, 800, 12])
}


@dataclass
class KeyedJagged:
    names: list[str]
    values: torch.Tensor
    lengths: torch.Tensor

    def by_key(self) -> dict:
        lengths = self.lengths.view(len(self.names), -1)
        return dict(
            zip(
                self.names,
                zip(self.values.split(lengths.sum(1).tolist()), lengths, strict=True),
                strict=True,
            )
        )


class Retrieval(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleDict(
            {k: nn.EmbeddingBag(n, 8, mode="sum") for k, n in SIZES.items()}
        )
        self.query, self.item = nn.Linear(48, 16), nn.Linear(48, 16)

    def forward(self, features: KeyedJagged) -> torch.Tensor:
        parts, pooled = features.by_key(), []
        for key, table in self.tables.items():
            ids, lengths = parts[key]
            pooled.append(table(ids, lengths.cumsum(0) - lengths))
        return (self.query(torch.cat(pooled[:6], 1)) * self.item(torch.cat(pooled[6:], 1))).sum(1)


def build() -> dict:
    torch.manual_seed(0)
    lengths = torch.ones(12, 64, dtype=torch.long)
    lengths[[1, 5, 10]] = torch.randint(0, 20, (3, 64))
    values = [
        torch.randint(1, size, (int(row.sum()),))
        for size, row in zip(SIZES.values(), lengths, strict=True)
    ]
    values[6][26] = 10
    return {
        "model": Retrieval(),
        "inputs": (KeyedJagged(list(SIZES), torch.cat(values), lengths.flatten()),),
        "targets": torch.randint(0, 2, (64,)).float(),
        "loss_fn": nn.BCEWithLogitsLoss(),
    }


def smallest() -> dict:
    bundle = build()
    features = KeyedJagged(list(SIZES), torch.tensor([10]), (torch.arange(12) == 6).long())
    return {**bundle, "inputs": (features,), "targets": bundle["targets"][26:27]}


def fix(bundle: dict) -> None:
    bundle["model"].tables["f6"] = nn.EmbeddingBag(11, 8, mode="sum")

"""peak memory (PSS) for 1 GB of weights, less that of the same command on 1 MB"""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from benchmarks.cases import BADBATCH, Row
from benchmarks.memory import MB, peak


def measure(folder: Path) -> Iterator[Row]:
    small, large = _saved(folder, width=128), _saved(folder, width=4096)
    for weights in ("all", "needed"):
        command = [BADBATCH, "shrink", "--json", "--weights", weights, "-o", str(folder / weights)]
        base, ours = peak([*command, str(small)]), peak([*command, str(large)])
        yield {
            "`--weights`": weights,
            "File": f"{large.stat().st_size / MB:.0f} MB",
            "Added memory": f"{(ours - base) / large.stat().st_size:.2f}x the file",
            "minimal.pt": f"{(folder / weights / 'minimal.pt').stat().st_size / MB:.2f} MB",
        }


def _saved(folder: Path, width: int) -> Path:
    """The label is at fault, so every replay reads every weight."""
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(15)), nn.Linear(width, 10))
    targets = torch.arange(16).clamp(max=9).index_fill(0, torch.tensor(11), 10)
    loss = {"loss_fn": nn.CrossEntropyLoss(), "targets": targets}
    path = folder / f"layers-{width}.pt"
    torch.save({"model": model, "inputs": (torch.randn(16, width),), **loss}, path)
    return path

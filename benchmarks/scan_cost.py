"""a scan and a bare forward pass, against a training epoch, in CPU time on one thread"""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import badbatch
from benchmarks.capture_cost import models, one_thread
from benchmarks.cases import Row

ROUNDS, ROWS = 15, 16


def measure(folder: Path) -> Iterator[Row]:
    with one_thread():
        yield from (_measure(*each) for each in models())


def _measure(name: str, model: nn.Module, rows: torch.Tensor) -> Row:
    samples = TensorDataset(rows, torch.zeros(len(rows), dtype=torch.long))
    loader, optimizer = DataLoader(samples + samples, ROWS), torch.optim.AdamW(model.parameters())

    def step(model: nn.Module, batch: list[torch.Tensor]) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    def train() -> None:
        for batch in loader:
            step(model, batch)

    others: dict[str, Callable[[], object]] = {
        "Scan": lambda: badbatch.scan(model, loader, step, quiet=True),
        "Forward alone": torch.no_grad()(lambda: [model(inputs) for inputs, _ in loader]),
    }
    shares = {label: list[float]() for label in others}
    for _ in range(ROUNDS):
        epoch = _seconds(train)
        for label, action in others.items():
            shares[label].append(_seconds(action) / epoch)
    return {"Model": name, **{k: f"{statistics.median(x):.2f}" for k, x in shares.items()}}


def _seconds(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start

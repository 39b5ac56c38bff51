"""a healthy training step under `capture`, without the guard, in CPU time on one thread"""

import contextlib
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torch import nn

import badbatch
from benchmarks.cases import Row

ROUNDS, MANY_STEPS = 41, 2000


def measure(folder: Path) -> Iterator[Row]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # waiting threads spin, which would drown a cost this small
    try:
        yield from _rows(folder)
    finally:
        torch.set_num_threads(threads)


def _rows(folder: Path) -> Iterator[Row]:
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    encoder = nn.Sequential(nn.Embedding(8000, 128), nn.TransformerEncoder(layer, 6), nn.Flatten())
    yield _measure("Transformer, 6 layers", encoder, torch.randint(8000, (5, 48)), folder)
    blocks = (
        nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        for _ in range(10)
    )
    images = nn.Sequential(nn.Conv2d(3, 32, 1), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    yield _measure("CNN, 10 batch norms", images, torch.randn(5, 3, 32, 32), folder)


def _measure(name: str, model: nn.Module, batch: torch.Tensor, folder: Path) -> Row:
    """Steps vary by more than capture costs, so its cost is also timed on a batch of one."""
    capture = badbatch.capture(model, folder)

    def step(inputs: torch.Tensor, captured: bool) -> float:
        labels = torch.zeros(len(inputs), dtype=torch.long)
        with capture if captured else contextlib.nullcontext():
            start = time.process_time()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            return time.process_time() - start

    def timed(inputs: torch.Tensor, rounds: int) -> tuple[float, float]:
        pairs = [(step(inputs, False), step(inputs, True)) for _ in range(rounds)]
        alone = statistics.median(first for first, _ in pairs)
        return alone, statistics.median(second - first for first, second in pairs)

    alone, added = timed(batch, ROUNDS)
    _, fixed = timed(batch[:1], ROUNDS)
    return {
        "Step": name,
        "Alone": f"{alone * 1000:.0f} ms",
        "Added": f"{added / alone:+.1%}",
        "Added at a batch of one": f"{fixed * 1000:.2f} ms",
        f"Memory after {MANY_STEPS:,} more batches": f"{_growth(batch, folder) / 1e6:+.1f} MB",
    }


def _growth(batch: torch.Tensor, folder: Path) -> int:
    model = nn.Identity()

    def resident_after(steps: int) -> int:
        for _ in range(steps):
            model(batch)
        return psutil.Process().memory_info().rss

    with badbatch.capture(model, folder):
        settled = resident_after(100)
        return resident_after(MANY_STEPS) - settled

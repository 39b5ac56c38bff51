"""a healthy training step under `capture` and under `run`, in CPU time on one thread"""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

import badbatch
from badbatch.live.capturing.session import Session
from badbatch.live.monitor import Mode
from benchmarks.cases import Row, ratios

ROUNDS, STEPS, MANY_STEPS, LEAST_SECONDS = 61, 3, 2000, 0.1


def measure(folder: Path) -> Iterator[Row]:
    with one_thread():
        yield from (_measure(*each, folder) for each in (*models(), _many_modules()))


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # waiting threads spin, which would drown a cost this small
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def models() -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    """Yields each model's name, the model, and some rows for it."""
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    encoder = nn.Sequential(nn.Embedding(8000, 128), nn.TransformerEncoder(layer, 6), nn.Flatten())
    yield "Transformer, 6 layers", encoder, torch.randint(8000, (32, 48))
    blocks = (
        nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        for _ in range(10)
    )
    images = nn.Sequential(nn.Conv2d(3, 32, 1), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    yield "CNN, 10 batch norms", images, torch.randn(32, 3, 32, 32)


def _many_modules() -> tuple[str, nn.Module, torch.Tensor]:
    """A hard case: all of ResNet-50's modules and buffers, with little to compute."""
    from transformers import ResNetConfig, ResNetModel

    resnet = ResNetModel(ResNetConfig(embedding_size=16, hidden_sizes=[32, 64, 128, 256]))
    model = nn.Sequential(resnet.embedder, *resnet.encoder.stages, resnet.pooler, nn.Flatten())
    return "ResNet-50, an eighth as wide", model, torch.randn(32, 3, 96, 96)


def _measure(name: str, model: nn.Module, rows: torch.Tensor, folder: Path) -> Row:
    """Takes the fewest rows that make a step of 100 ms, since the cost does not grow with them."""
    optimizer = torch.optim.AdamW(model.parameters())
    watchers: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
        "`capture`": lambda: badbatch.capture(model, folder),
        "`run`": lambda: Session(None, folder, Mode.GUARD).active(),
        "`skip`": lambda: badbatch.capture(model, folder, bad_steps="skip"),
        "`detect_anomaly`": lambda: torch.autograd.set_detect_anomaly(True),
    }

    def epoch(size: int) -> float:
        """Returns the time of a step. The first is left out: it has none before it to let go of."""
        samples = TensorDataset(rows[:size], torch.zeros(size, dtype=torch.long))
        ends = []
        for inputs, labels in DataLoader(ConcatDataset([samples] * STEPS), size):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            ends.append(time.process_time())
        return (ends[-1] - ends[0]) / (STEPS - 1)

    def watched(label: str) -> float:
        with watchers[label]():
            return epoch(size)

    sizes = range(2, len(rows))
    size = next(n for n in sizes if all(epoch(n) >= LEAST_SECONDS for _ in range(ROUNDS)))
    timings = (partial(watched, label) for label in watchers)
    alone, found = ratios(partial(epoch, size), *timings, rounds=ROUNDS)
    added = (f"{each.median - 1:+.1%} ± {100 * each.error:.1f}" for each in found)
    return {
        "Step": name,
        "Alone": f"{alone * 1000:.0f} ms",
        **dict(zip(watchers, added, strict=True)),
        f"Memory after {MANY_STEPS:,} more batches": f"{_growth(rows, folder) / 1e6:+.1f} MB",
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

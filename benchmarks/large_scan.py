"""`scan --quick` against its loader and a full scan, and a scan on two ranks against one"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import badbatch
from benchmarks.capture_cost import models, one_thread
from benchmarks.cases import BADBATCH, Row, medians, seconds

ROWS, TOKENS, CLASSES = 16, 48, 48 * 128
SAMPLES, MANY_SAMPLES = 2000, 400_000

SCRIPT = f"""\
import sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from benchmarks.large_scan import *

model = next(models())[1]
for ids, labels in DataLoader(Texts(SAMPLES * 4), ROWS):
    nn.functional.cross_entropy(model(ids), labels).backward()
"""


class Texts(Dataset[tuple[torch.Tensor, int]]):
    """Turns a line of words into ids, which is about the least that a real data set does."""

    def __init__(self, size: int) -> None:
        words = torch.randint(8000, (1000, TOKENS)).tolist()
        self.lines, self.size = [" ".join(f"w{x}" for x in line) for line in words], size
        self.vocabulary = {f"w{number}": number for number in range(8000)}

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        words = self.lines[index % len(self.lines)].split()
        return torch.tensor([self.vocabulary[word] for word in words]), index % CLASSES


def measure(folder: Path) -> Iterator[Row]:
    model, loss = next(models())[1], nn.functional.cross_entropy

    def scan(size: int, quick: bool) -> float:
        loader = DataLoader(Texts(size), ROWS)
        return seconds(lambda: badbatch.scan(model, loader, loss_fn=loss, quick=quick, quiet=True))

    def read() -> float:
        loader = DataLoader(Texts(MANY_SAMPLES), ROWS)
        return seconds(lambda: sum(1 for _ in loader))

    def command(ranks: int) -> float:
        torchrun = [Path(sys.executable).with_name("torchrun"), "--standalone"]
        words = [
            *torchrun,
            f"--nproc-per-node={ranks}",
            "--no-python",
            BADBATCH,
            "scan",
            "train.py",
        ]
        options = {"cwd": folder, "env": {**os.environ, "OMP_NUM_THREADS": "1"}, "check": True}
        return seconds(lambda: subprocess.run(words, capture_output=True, **options))

    with one_thread():
        alone, quick = medians(read, lambda: scan(MANY_SAMPLES, True), rounds=3)
        few, full = medians(lambda: scan(SAMPLES, True), lambda: scan(SAMPLES, False), rounds=1)
    yield _row("`--quick`, over the loader alone", MANY_SAMPLES, quick, alone)
    yield _row("A full scan, over `--quick`", SAMPLES, full, few)
    (folder / "train.py").write_text(SCRIPT)
    yield _row("One rank, over two", 4 * SAMPLES, command(1), command(2))


def _row(name: str, samples: int, time: float, other: float) -> Row:
    times = f"{time:.1f} s and {other:.1f} s"
    return {
        "Measure": name,
        "Samples": f"{samples:,}",
        "Times": times,
        "Ratio": f"{time / other:.2f}",
    }

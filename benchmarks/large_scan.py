"""`scan --quick` against its loader and a full scan, and a scan on two ranks against one"""

import io
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

import badbatch
from benchmarks.capture_cost import models, one_thread
from benchmarks.cases import BADBATCH, Row, ratios, seconds

ROWS, TOKENS, CLASSES = 16, 48, 48 * 128
SAMPLES, ROUNDS = 2000, 15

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


class Photos(Dataset[tuple[torch.Tensor, int]]):
    """Decodes a JPEG of 256 by 256 pixels, and makes it small."""

    def __init__(self, size: int) -> None:
        noise = torch.randint(256, (32, 32, 3), dtype=torch.uint8).numpy()
        Image.fromarray(noise).resize((256, 256)).save(file := io.BytesIO(), "JPEG")
        self.file, self.size = file.getvalue(), size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        pixels = np.array(Image.open(io.BytesIO(self.file)).resize((32, 32)))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, index % 32


def measure(folder: Path) -> Iterator[Row]:
    transformer, cnn = (model for _, model, _ in models())
    many = [("texts", transformer, Texts(200_000)), ("photos", cnn, Photos(10_000))]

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
        for name, model, data in many:
            reading, scanning = partial(_read, data), partial(_scan, model, data, True)
            alone, (ratio,) = ratios(reading, scanning, rounds=ROUNDS)
            yield {
                "Measure": f"`--quick`, over the loader alone: {name}",
                "Samples": f"{len(data):,}",
                "Times": f"{alone:.1f} s for the loader",
                "Ratio": f"{ratio.median:.2f} ± {ratio.error:.2f}",
            }
        full, quick = (_scan(transformer, Texts(SAMPLES), quick) for quick in (False, True))
    yield _row("A full scan of the Transformer, over `--quick`", SAMPLES, full, quick)
    (folder / "train.py").write_text(SCRIPT)
    yield _row("One rank, over two", 4 * SAMPLES, command(1), command(2))


def _scan(model: nn.Module, data: Dataset, quick: bool) -> float:
    options = {"loss_fn": nn.functional.cross_entropy, "quick": quick, "quiet": True}
    return seconds(lambda: badbatch.scan(model, DataLoader(data, ROWS), **options))


def _read(data: Dataset) -> float:
    return seconds(lambda: sum(1 for _ in DataLoader(data, ROWS)))


def _row(name: str, samples: int, time: float, other: float) -> Row:
    times = f"{time:.1f} s and {other:.1f} s"
    return {
        "Measure": name,
        "Samples": f"{samples:,}",
        "Times": times,
        "Ratio": f"{time / other:.2f}",
    }

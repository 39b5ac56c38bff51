"""a healthy script under `run` and `scan`, against the script alone"""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cases import Row

ROUNDS, STEPS, MANY_STEPS = 5, 20, 5000
BADBATCH = [sys.executable, "-m", "badbatch"]

# It times its own epoch, in CPU time on one thread, and prints that with its peak memory.
SCRIPT = """\
import json, resource, sys, time, torch
from torch import nn

torch.set_num_threads(1)
name, steps = sys.argv[1], int(sys.argv[2])
if name == "Transformer":
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = nn.Sequential(nn.Embedding(8000, 128), nn.TransformerEncoder(layer, 6), nn.Flatten())
    rows, sample = 16, lambda: torch.randint(8000, (48,))
elif name == "CNN":
    blocks = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(10)]
    model = nn.Sequential(nn.Conv2d(3, 32, 1), *sum(blocks, ()), nn.Flatten())
    rows, sample = 16, lambda: torch.randn(3, 32, 32)
else:
    model = nn.Sequential(nn.Embedding(8000, 16), nn.Flatten(), nn.Linear(256, 10))
    rows, sample = 20, lambda: torch.randint(8000, (16,))

class Samples:
    __len__ = lambda self: rows * steps
    __getitem__ = lambda self, index: (sample(), index % 10)

optimizer = torch.optim.AdamW(model.parameters())
start = time.process_time()
for x, y in torch.utils.data.DataLoader(Samples(), rows, shuffle=True):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(json.dumps([time.process_time() - start, peak]))
"""


def measure(folder: Path) -> Iterator[Row]:
    (folder / "train.py").write_text(SCRIPT)
    for name in ("Transformer", "CNN"):
        pairs = [
            [_epoch(folder, how, name, STEPS)[0] for how in ("alone", "scan")]
            for _ in range(ROUNDS)
        ]
        share = statistics.median(scan / alone for alone, scan in pairs)
        yield {"Measure": f"An epoch of the {name}", "`run`": "", "`scan`": f"{share:.2f}x"}
    sizes = (MANY_STEPS // 10, MANY_STEPS)
    both = {how: [_least(folder, how, steps) for steps in sizes] for how in ("run", "scan")}
    times = {f"`{how}`": f"{many[0] / few[0]:.1f}x" for how, (few, many) in both.items()}
    peaks = {f"`{how}`": f"{(many[1] - few[1]) / 1e6:+.0f} MB" for how, (few, many) in both.items()}
    yield {"Measure": "100,000 samples against 10,000: time", **times}
    yield {"Measure": "100,000 samples against 10,000: peak memory", **peaks}


def _least(folder: Path, how: str, steps: int) -> list[float]:
    return min(_epoch(folder, how, "tiny", steps) for _ in range(3))


def _epoch(folder: Path, how: str, name: str, steps: int) -> list[float]:
    """Returns the epoch's seconds, and the bytes of the script's process at its peak."""
    command = [sys.executable] if how == "alone" else [*BADBATCH, how]
    done = subprocess.run(
        [*command, "train.py", name, str(steps)], cwd=folder, capture_output=True, check=True
    )
    output = (folder / "badbatch-out/scan.log").read_bytes() if how == "scan" else done.stdout
    numbers: list[float] = json.loads(output.splitlines()[-1])
    return numbers

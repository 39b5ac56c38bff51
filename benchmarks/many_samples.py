"""the whole commands on 100,000 samples, against 10,000"""

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cases import BADBATCH, Row

SIZES = (10_000, 100_000)

SCRIPT = """\
import resource, sys, torch
from torch import nn

class Samples:
    __len__ = lambda self: int(sys.argv[1])
    __getitem__ = lambda self, index: (torch.randint(8000, (16,)), index % 10)

model = nn.Sequential(nn.Embedding(8000, 16), nn.Flatten(), nn.Linear(256, 10))
optimizer = torch.optim.AdamW(model.parameters())
for x, y in torch.utils.data.DataLoader(Samples(), 20, shuffle=True):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def measure(folder: Path) -> Iterator[Row]:
    (folder / "train.py").write_text(SCRIPT)
    for command in ("run", "scan"):
        (few, small), (many, large) = (_cost(folder, command, size) for size in SIZES)
        yield {
            "Command": f"`{command}`",
            "Time": f"{many / few:.1f}x",
            "Peak memory": f"{small / 1e6:.0f} MB, then {large / 1e6:.0f} MB",
        }


def _cost(folder: Path, command: str, size: int) -> tuple[float, int]:
    """Returns the command's seconds, and the bytes of the script's process at its peak."""
    start = time.perf_counter()
    words = [BADBATCH, command, "train.py", str(size)]
    done = subprocess.run(words, cwd=folder, capture_output=True, check=True)
    output = (folder / "badbatch-out/scan.log").read_bytes() if command == "scan" else done.stdout
    return time.perf_counter() - start, int(output.splitlines()[-1])

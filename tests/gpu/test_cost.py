"""What `badbatch run` costs a healthy job on a GPU. The times are only recorded."""

import json
import subprocess
import sys

import pytest

from gpu.checks import IS_SIMULATED
from jobs import BADBATCH

pytestmark = pytest.mark.gpu

# Layers, width, rows and tokens. Python sets the pace of the first, and the GPU that of the last.
SIZES = {"small": (2, 128, 8, 32), "large": (12, 768, 8, 512)}
if IS_SIMULATED:
    del SIZES["large"]

SCRIPT = f"""\
import json, statistics, sys, time, warnings
import torch
from torch import nn

def train(layers, width, rows, tokens):
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0, batch_first=True)
    blocks = nn.TransformerEncoder(block, layers)
    model = nn.Sequential(nn.Embedding(8000, width), blocks, nn.Linear(width, 8000)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    texts = torch.utils.data.TensorDataset(torch.randint(8000, (25 * rows, tokens)))
    torch.cuda.reset_peak_memory_stats()
    ends, waits = [], []
    for (ids,) in torch.utils.data.DataLoader(texts, rows):
        ids = ids.cuda()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("synchroniz" in str(each.message) for each in caught))
        loss = loss.item()
        ends.append(time.perf_counter())
    step = statistics.median(b - a for a, b in zip(ends[4:], ends[5:]))
    peak = torch.cuda.max_memory_allocated()
    # Torch warns of the waits that drain the queue, and not of those for an event.
    return dict(loss=loss, step_ms=step * 1000, drains=statistics.median(waits), peak_bytes=peak)

torch.autograd.set_detect_anomaly("anomaly" in sys.argv)
print(json.dumps({{name: train(*size) for name, size in {SIZES}.items()}}))
"""


def test_a_job_learns_the_same_under_run(tmp_path, record_property):
    (tmp_path / "train.py").write_text(SCRIPT)

    def figures(label, *launcher):
        found = json.loads(subprocess.check_output([*launcher, "train.py", label], cwd=tmp_path))
        record_property(label, found)
        return found

    alone, watched = figures("alone", sys.executable), figures("run", *BADBATCH, "run")
    if not IS_SIMULATED:
        figures("skip", *BADBATCH, "run", "--bad-steps", "skip"), figures("anomaly", sys.executable)
    for name in SIZES:
        assert watched[name]["peak_bytes"] < 1.01 * alone[name]["peak_bytes"]
        # Atomic additions land in any order, so two runs differ in the last bits.
        assert watched[name]["loss"] == pytest.approx(alone[name]["loss"], rel=1e-3)

"""Code that `torch.compile` has turned into GPU kernels."""

import json

import pytest

from gpu.checks import IS_SIMULATED
from jobs import badbatch

pytestmark = pytest.mark.gpu

# The simulator cannot run Triton's code, so there the graph calls PyTorch's own kernels.
BACKEND = "aot_eager" if IS_SIMULATED else "inductor"

SCRIPT = f"""\
import torch
from torch import nn

model = torch.compile(nn.Sequential(nn.Embedding(320, 16), nn.GELU()).cuda(), backend={BACKEND!r})
for step in range(4):
    ids = torch.randint(0, 320, (16, 64))
    if step == 3:
        ids[15, 23] = 320
    model(ids.cuda()).sum().backward()
    torch.cuda.synchronize()
    print("finished step", step, flush=True)
"""


def test_run_names_the_id_that_a_compiled_lookup_refuses(tmp_path, record_property):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = badbatch("run", "-o", "out", "train.py", cwd=tmp_path)
    record_property("backend", BACKEND)
    assert done.returncode == 1 and "finished step 2" in done.stdout, done.stderr
    report = json.loads((tmp_path / "out/report.json").read_text())
    record_property("report", report)
    assert "[15, 23] is 320" in report["cause"]
    assert (report["device"], report["evidence"]) == ("cuda:0", "observed")
    assert report["test_verified"], report["notes"]

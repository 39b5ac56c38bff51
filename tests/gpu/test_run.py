"""`badbatch run`, `capture` and `save` in a script that uses a GPU."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from badbatch.contract.report import Report
from jobs import badbatch
from service.harness import BADBATCH, free_port

pytestmark = pytest.mark.gpu

HEADER = """\
import os, torch, badbatch
from torch import nn
from torch.nn import functional as F
ids = torch.ones(4, 6, dtype=torch.long)
ids[2, 1] = 12
"""

MIXED = """
class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 4), nn.Linear(4, 3)
        self.mean, self.scale = torch.ones(4).cuda(), torch.ones(1)

    def forward(self, ids, lengths):
        words = self.words(ids[:, : int(lengths.numpy().max())]).mean(1)
        return self.head(words - self.mean) * float(self.scale.numpy()[0])

loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2, 3]).cuda())
model = Mixed().cuda()
scores = model(ids.cuda(), torch.tensor([6, 4, 3, 5]))
loss(scores, torch.tensor([0, 3, 1, 2]).cuda())
"""

EVALUATION = """
layers = (layer for _ in range(40) for layer in (nn.Linear(8, 8), nn.ReLU()))
model, labels = nn.Sequential(*layers).cuda(), torch.zeros(1 << 17, dtype=torch.long)
labels[5] = 8
with torch.{mode}():
    F.cross_entropy(model(torch.randn(1 << 17, 8).cuda()), labels.cuda())
"""

LATE = """
model = nn.Embedding(10, 2).to({device!r})
with badbatch.capture(model):
    for batch in (ids % 10, ids, ids % 10, ids % 10):
        model(batch.to({device!r})).sum().backward()
"""


def run(script, folder):
    (folder / "train.py").write_text(HEADER + script)
    done = badbatch("run", "train.py", cwd=folder)
    assert done.returncode == 1, done.stderr
    return verified(folder / "badbatch-out", done)


def verified(out, done):
    assert (out / "report.json").exists(), done.stderr
    report = Report.model_validate_json((out / "report.json").read_text())
    assert (report.evidence, report.test_verified) == ("observed", True), report.notes
    assert not any("moved" in note or "on the CPU" in note for note in report.notes)
    return report


def python(script, folder):
    (folder / "train.py").write_text(HEADER + script)
    return subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, cwd=folder)


def test_each_tensor_goes_back_to_its_device_and_so_again_from_the_result(tmp_path):
    report = run(MIXED, tmp_path)
    assert (report.cause, report.device) == ("targets[1] is 3; nll_loss takes 0 to 2", "cuda:0")
    done = badbatch("shrink", "badbatch-out/minimal.pt", "-o", "again", cwd=tmp_path)
    assert verified(tmp_path / "again", done).device == "cuda:0"


@pytest.mark.simulated
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_a_step_that_fits_only_without_gradients(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_FAKE_MB", "128")
    assert run(EVALUATION.format(mode=mode), tmp_path).cause.startswith("targets[5] is 8")


def test_a_call_that_would_kill_the_device_never_starts(tmp_path):
    script = "try:\n    nn.Embedding(10, 2).cuda()(ids.cuda())\nexcept IndexError as error:\n"
    (tmp_path / "train.py").write_text(HEADER + script + "    print(type(error), ids.cuda().sum())")
    done = badbatch("run", "train.py", cwd=tmp_path)
    assert done.returncode == 0 and "Violation'> tensor(35" in done.stdout


def test_an_error_that_comes_late_leaves_the_step_that_caused_it(tmp_path):
    done = python(LATE.format(device="cuda"), tmp_path)
    assert "device-side assert" in done.stderr and "badbatch: wrote step 2" in done.stderr
    done = badbatch("shrink", "badbatch-out/bundle.pt", "-o", "out", cwd=tmp_path)
    assert verified(tmp_path / "out", done).cause.startswith("inputs[0][2, 1] is 12")


@pytest.mark.simulated
def test_capture_watches_the_gpu_in_use_and_touches_no_other(tmp_path, contexts):
    done = python(LATE.format(device="cuda:1"), tmp_path)
    assert "badbatch: wrote step 2" in done.stderr
    bundle = torch.load(tmp_path / "badbatch-out/bundle.pt", weights_only=False)
    assert bundle["inputs"][0][2, 1] == 12 and "cuda_rng_state" in bundle
    assert contexts() == {1}


@pytest.mark.simulated
def test_a_script_that_chooses_its_own_gpu_is_replayed_there(tmp_path, contexts):
    run(
        'os.environ["CUDA_VISIBLE_DEVICES"] = "1"\nnn.Embedding(10, 2).cuda()(ids.cuda())', tmp_path
    )
    assert contexts() == {1}


@pytest.mark.simulated
def test_a_rank_shrinks_on_its_own_gpu(tmp_path, contexts):
    script = 'if rank := int(os.environ["RANK"]):\n    nn.Embedding(10, 2).to(rank)(ids.to(rank))'
    (tmp_path / "train.py").write_text(HEADER + script)
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", "--no-python"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*torchrun, BADBATCH, "run", "train.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
    assert verified(tmp_path / "badbatch-out/rank1", done).device == "cuda:1"
    assert contexts() == {1}


def test_save_after_an_assert_says_what_to_do(tmp_path):
    script = """
model = nn.Embedding(10, 2).cuda()
model(ids.cuda())
try:
    badbatch.save("bundle.pt", model, ids)
except badbatch.BadInput as error:
    print(error.code, error.remedy)
print(badbatch.save("host.pt", nn.Embedding(10, 2), ids), flush=True)
"""
    said = python(script, tmp_path).stdout
    assert said.startswith("dead_device Run the script with `badbatch run`")
    assert sorted(file.name for file in tmp_path.glob("*.pt")) == ["host.pt"]


LOADS = """
data = [(ids[0] * (12 if index in (5, 6, 21) else 1), index % 2) for index in range(32)]
model = nn.Sequential(nn.Embedding(10, 2), nn.Flatten(), nn.BatchNorm1d(12)).cuda()
optimizer = torch.optim.SGD(model.parameters())
for words, labels in torch.utils.data.DataLoader(data, 8):
    F.cross_entropy(model(words.cuda()), labels.cuda()).backward()
    optimizer.step()
"""


def test_the_crash_names_its_samples_and_a_scan_finds_the_rest(tmp_path):
    run(LOADS, tmp_path)
    out = tmp_path / "badbatch-out"
    assert re.search(r"SAMPLES = {5: '\S+', 6: '\S+'}", (out / "test_regression.py").read_text())
    done = badbatch("scan", "--json", "train.py", cwd=tmp_path)
    assert [each["index"] for each in json.loads(done.stdout)["samples"]] == [5, 6, 21]

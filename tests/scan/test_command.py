"""`badbatch scan`, on scripts as people write them."""

import json
import signal
import subprocess
import time

import pytest

from badbatch.cli import main
from jobs import BADBATCH, badbatch

DATA = """\
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

def data(size, labels=(), scales=()):
    y, scale = torch.arange(size) % 3, torch.ones(size)
    y[list(labels)], scale[list(scales)] = 3, -1
    return TensorDataset(torch.randn(size, 4), y, scale)

model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def loss_of(x, y, scale):
    torch.distributions.Normal(0.0, scale)
    return F.cross_entropy(model(x / 2), y)
"""

TRAINS_AND_SAVES = """
import os, pathlib, shutil, sqlite3
train = DataLoader(data(100, labels=[4, 5, 99], scales=[50]), 16, shuffle=True, drop_last=True)
mean = sum(x.sum(0) for x, _, _ in train) / 100
model(next(iter(train))[0])
before = model[0].weight.clone()
shutil.rmtree("old")
os.makedirs("runs/1")
for epoch in range(3):
    for batch in train:
        optimizer.zero_grad()
        loss_of(*batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    torch.save(model.state_dict(), "runs/1/draft.pt")
    os.replace("runs/1/draft.pt", "best.pt")
    with open("history.csv", "a") as file:
        file.write(f"{epoch}\\n")
model.load_state_dict(torch.load("best.pt"))
assert torch.equal(model[0].weight, before)
assert pathlib.Path("history.csv").read_text() == "epoch\\n0\\n1\\n2\\n"
assert {"runs", "best.pt"} <= {*os.listdir()} and not os.path.exists("old/model.pt")
sqlite3.connect("runs.db").execute("create table runs (loss)")
with torch.no_grad():
    for batch in DataLoader(data(30, labels=[7]), 8):
        loss_of(*batch)
"""


def scanned(folder, script, *arguments, options=()):
    (folder / "train.py").write_text(DATA + script)
    done = badbatch("scan", "--json", "-o", "out", *options, "train.py", *arguments, cwd=folder)
    result = json.loads(done.stdout)
    assert result == json.loads((folder / "out/scan.json").read_text())
    return done.returncode, result, [(x["loader"], x["index"]) for x in result["samples"]]


def test_it_goes_on_after_each_finding_and_changes_nothing(tmp_path):
    files = {"history.csv": "epoch\n", "best.pt": "weights", "old/model.pt": "weights"}
    (tmp_path / "old").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    status, result, found = scanned(tmp_path, TRAINS_AND_SAVES)
    assert found == [*(("train", index) for index in (4, 5, 50, 99)), ("validation", 7)]
    assert (status, result["checked"], result["complete"]) == (1, 130, True)
    assert result["notes"] == []
    assert {x.name for x in tmp_path.iterdir()} == {"train.py", "out", "old", *files} - {
        "old/model.pt"
    }
    assert {name: (tmp_path / name).read_text() for name in files} == files


def test_a_prefetcher_and_a_script_for_torchrun(tmp_path):
    script = """
import itertools
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
train, _ = random_split(data(64, labels=[31]), [64, 0])
loader = DataLoader(train, 8, sampler=torch.utils.data.DistributedSampler(train), num_workers=1)
for (x, y, scale), _ in itertools.pairwise(itertools.chain(loader, [None])):
    F.cross_entropy(model(x / 2), y * 1 + 0).backward()
"""
    status, result, found = scanned(tmp_path, script)
    assert (status, result["complete"], found) == (1, True, [("train", 31)])


def test_an_evaluation_before_a_batch_that_was_read_ahead_is_no_training(tmp_path):
    script = """
loss_of = lambda x, y, _: F.cross_entropy(model(x), y)
first, last = DataLoader(data(8), 4)
loss_of(*first).backward()
with torch.no_grad():
    for batch in list(DataLoader(data(12, labels=[6]), 4)):
        loss_of(*batch)
loss_of(*last).backward()
"""
    assert scanned(tmp_path, script)[2] == [("validation", 6)]


def test_lightning_validates_in_each_round_and_leaves_no_log(tmp_path):
    script = """
import lightning

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return loss_of(*batch)

    validation_step = training_step

    def configure_optimizers(self):
        return optimizer

loaders = DataLoader(data(200, scales=[150]), 8), DataLoader(data(48, labels=[40]), 8)
trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, accumulate_grad_batches=2)
trainer.fit(Module(), *loaders)
"""
    _, result, found = scanned(tmp_path, script)
    assert (result["checked"], result["complete"], result["notes"]) == (248, True, [])
    assert sorted(found) == [("train", 150), ("validation", 40)]
    assert {each.name for each in tmp_path.iterdir()} == {"train.py", "out"}


def test_a_crash_at_a_certain_step_blames_no_sample(tmp_path):
    script = """
for step, batch in enumerate(DataLoader(data(12), 2)):
    loss_of(*batch) * [1, 1, 1, 1][step]
"""
    status, result, found = scanned(tmp_path, script)
    assert (status, found) == (1, []) and "IndexError" in result["faults"][0]


def test_compiled_code_is_checked_by_the_rules_and_never_compiled(tmp_path):
    script = """
def compiler(graph, inputs):
    raise SystemExit("compiled")

for batch in DataLoader(data(20, labels=[3, 17]), 4):
    torch.compile(loss_of, backend=compiler)(*batch).backward()
"""
    status, result, found = scanned(tmp_path, script)
    assert (status, found, result["notes"]) == (1, [("train", 3), ("train", 17)], [])
    assert all("nll_loss takes 0 to 2" in each["cause"] for each in result["samples"])


def test_a_process_that_dies_clears_no_sample(tmp_path):
    script = """
import os
for batch in DataLoader(data(8), 4):
    loss_of(*batch), os._exit(9)
"""
    _, result, found = scanned(tmp_path, script)
    assert not (found or result["complete"] or result["checked"]) and result["notes"]


def test_a_step_that_differentiates_by_itself(tmp_path):
    script = """
for x, y, scale in DataLoader(data(16, labels=[9]), 4):
    torch.func.grad(torch.sin)(x.sum())
    loss_of(x, y, scale).backward()
"""
    _, result, found = scanned(tmp_path, script)
    assert (found, result["complete"], result["notes"]) == ([("train", 9)], True, [])


def test_a_script_with_no_loader_is_not_called_healthy(tmp_path):
    status, result, _ = scanned(tmp_path, "model(torch.ones(2, 4))")
    assert (status, result["complete"]) == (2, False) and "DataLoader" in result["notes"][0]


def test_a_sample_of_the_validation_loader_is_reached(tmp_path):
    script = """
losses = [loss_of(*batch) for batch in DataLoader(data(10), 5)]
print(sum(losses) / len(losses))
with torch.no_grad():
    for batch in DataLoader(data(30, labels=[21, 22]), 8):
        loss_of(*batch)
"""
    status, result, found = scanned(tmp_path, script, options=["--samples", "22"])
    assert (status, result["checked"], found) == (1, 1, [("validation", 22)])


def test_ctrl_c_keeps_what_was_found(tmp_path):
    script = """
import time
for step, batch in enumerate(DataLoader(data(64, labels=[2]), 8)):
    if step == 2:
        print("waiting", flush=True)
        time.sleep(600)
    loss_of(*batch)
"""
    (tmp_path / "train.py").write_text(DATA + script)
    log, deadline = tmp_path / "badbatch-out/scan.log", time.monotonic() + 120
    with subprocess.Popen([*BADBATCH, "scan", "train.py"], cwd=tmp_path) as process:
        while not (log.exists() and "waiting" in log.read_text()) and time.monotonic() < deadline:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
    result = json.loads(log.with_name("scan.json").read_text())
    assert (process.returncode, result["complete"], result["samples"][0]["index"]) == (1, False, 2)


@pytest.mark.parametrize("words", [[], ["absent.py"], ["--samples", "a,-1", __file__]])
def test_bad_input(words, capsys):
    assert main(["scan", *words]) == 2
    assert capsys.readouterr().err.startswith("badbatch: ")

"""In a training step `run` checks on the device, and nothing made of a safe value gets out."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import badbatch
from badbatch.live.capturing import ranks
from capture.skips import assert_same, samples, train
from capture.training import opened
from jobs import BADBATCH

pytestmark = pytest.mark.gpu


@pytest.mark.simulated
def test_run_adds_two_waits_to_a_step_and_changes_no_result(tmp_path):
    script = Path(__file__).with_name("waits.py")
    alone, watched = (
        json.loads(subprocess.check_output([*launcher, script], cwd=tmp_path))
        for launcher in ([sys.executable], [*BADBATCH, "run"])
    )
    added = {name: watched[name][0] - alone[name][0] for name in alone}
    assert added == dict.fromkeys(alone, 2) | {"batch norms": 1}  # that model indexes nothing
    assert [loss for _, loss in watched.values()] == [loss for _, loss in alone.values()]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(10, 3), nn.BatchNorm1d(3)

    def forward(self, ids):
        return self.norm(self.words(ids).mean(1))


def job(folder, word=0, label=0, on_loss=lambda loss: None):
    """Its third step is bad. Returns the error, and the state before and after that step."""
    model, outputs = Counting().cuda(), []
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(Exception) as caught, badbatch.capture(out=folder, bad_steps="stop"):
        for step in range(4):
            ids, labels = torch.randint(10, (4, 5)), torch.randint(3, (4,))
            if step == 2:
                ids[1, 3], labels[2] = word, label
                before = {name: x.clone() for name, x in model.state_dict().items()}
            outputs.append(model(ids.cuda()))
            on_loss(loss := F.cross_entropy(outputs[-1], labels.cuda()))
            loss.backward()
            optimizer.step()
    (line,) = map(json.loads, (folder / "failures.jsonl").read_text().splitlines())
    assert (line["step"], line["bundle"]) == (3, "bundle.pt")
    return caught.value, before, model, len(outputs)


def test_a_bad_id_leaves_no_output_and_no_trace_in_a_buffer(tmp_path):
    error, before, model, outputs = job(tmp_path, word=10)
    assert (error.value, error.coordinates, error.module, outputs) == (10, (1, 3), "words", 2)
    assert_same(model.state_dict(), before)


def test_a_bad_label_gives_no_number_and_no_update(tmp_path):
    losses = []
    error, before, model, _ = job(tmp_path, label=3, on_loss=losses.append)
    assert (error.value, error.coordinates) == (3, (2,))
    assert losses[-1].isnan() and model.norm.weight.grad.isnan().all()
    assert torch.equal(model.words.weight, before["words.weight"])
    assert opened(tmp_path / "bundle.pt").batch["targets"][2] == 3


def test_with_other_ranks_a_bad_label_never_gets_to_backward(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "has_peers", lambda: True)
    error, _, model, _ = job(tmp_path, label=3)
    assert error.value == 3 and model.norm.weight.grad.isfinite().all()


def test_a_script_that_trips_over_that_loss_is_told_of_the_label(tmp_path):
    error, *_ = job(tmp_path, label=3, on_loss=lambda loss: int(loss.item()))
    assert isinstance(error, ValueError)
    assert "target[2] is 3" in (tmp_path / "failures.jsonl").read_text()


@pytest.mark.simulated
@pytest.mark.parametrize("options", [{}, {"every": 2}, {"scales": True}])
def test_a_job_skips_on_a_gpu_as_by_hand(tmp_path, options):
    data = samples({5: "id", 18: "label", 30: "nan"})
    with badbatch.capture(out=tmp_path, bad_steps="skip"):
        ours = train(data, device="cuda", **options)
    assert_same(ours, train(data, [1, 4, 7], device="cuda", **options))
    lines = map(json.loads, (tmp_path / "failures.jsonl").read_text().splitlines())
    assert [each["samples"][0]["index"] for each in lines] == [5, 18, 30] * 2

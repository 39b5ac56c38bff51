"""Weights are mapped from their file, and only those that a step reads take memory."""

import psutil
import pytest
import safetensors.torch
import torch
from torch import nn

from badbatch.bundle.load import load
from badbatch.contract.request import Request
from badbatch.replay import work_limit
from inprocess import reduced
from jobs import shrink

IDS = torch.tensor([[1, 2, 3], [4, 10, 6]])


def deep():
    return nn.Sequential(nn.Embedding(10, 1024), *(nn.Linear(1024, 1024) for _ in range(5)))


def mapped_from(tensor):
    regions = psutil.Process().memory_maps(grouped=False)
    spans = ((*(int(x, 16) for x in each.addr.split("-")), each.path) for each in regions)
    return next(path for start, stop, path in spans if start <= tensor.data_ptr() < stop)


@pytest.mark.parametrize("kind", ["bundle", "checkpoint", "safetensors"])
def test_large_weights_are_mapped_and_their_file_is_never_changed(kind, tmp_path):
    model, file = deep(), tmp_path / "weights"
    torch.save(IDS, tmp_path / "batch.pt")
    if kind == "bundle":
        torch.save({"model": model, "inputs": IDS}, file)
        request = Request.of(file)
    else:
        save = torch.save if kind == "checkpoint" else safetensors.torch.save_file
        save(model.state_dict(), file)
        request = Request.of(tmp_path / "batch.pt", model=f"{__name__}:deep", state=file)
    before, weight = file.read_bytes(), load(request).step.model[3].weight
    assert mapped_from(weight) == str(file) and torch.equal(weight, model[3].weight)
    weight.detach().zero_()
    assert file.read_bytes() == before


def test_weights_needed_writes_a_small_file_that_torch_opens(tmp_path):
    result = shrink({"model": deep(), "inputs": IDS}, tmp_path, weights="needed")
    assert result.report.test_verified and (result.out / "minimal.pt").stat().st_size < 100_000
    with pytest.raises(IndexError):
        result.minimal["model"](result.minimal["inputs"])


def test_a_model_larger_than_memory_gets_its_cause(monkeypatch):
    monkeypatch.setattr(work_limit, "memory_bytes", lambda: 10 << 20)
    model, ran = deep(), []
    model[4].register_forward_hook(lambda *_: ran.append(1))
    result = reduced(model, IDS)
    assert result.cause.startswith("inputs[1, 1] is 10") and result.inputs.numel() == 1
    assert not ran


@pytest.mark.parametrize("other", [torch.zeros(2, 3).to(torch.float8_e4m3fn), IDS.to("meta")])
def test_float8_and_meta_tensors_in_a_batch(other, tmp_path):
    class Model(nn.Embedding):
        def forward(self, ids, other):
            return super().forward(ids)

    result = reduced(Model(10, 2), (IDS, other))
    assert result.cause.startswith("inputs[0][1, 1] is 10") and result.inputs[0].numel() == 1

"""The pytest file is one that a reviewer would merge."""

import importlib
import re
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from badbatch.bundle.load import assemble
from badbatch.bundle.step.constructors import constructors_of
from badbatch.bundle.tensor_literals import of_tensor
from inprocess import reduced
from jobs import badbatch, run_pytest, shrink, shrink_case

TAGGER = """\
import json
from pathlib import Path

from torch import nn

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(json.loads(Path(__file__).with_name("sizes.json").read_text()), 4)

    def forward(self, ids):
        return self.words(ids)
"""


def test_a_long_input_gives_a_short_file_that_passes_ruff(tmp_path):
    result = shrink_case("roberta_length", tmp_path)
    text, report = result.test_file, result.report
    assert report.test_verified and report.trials + report.checks <= 100
    assert text.count("\n") <= 80 and max(map(len, text.splitlines())) <= 88
    assert "cumsum" in text and "b85" not in text
    assert "\n".join(report.operators) in (result.out / "report.md").read_text()
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=E,F,I,B", "--no-cache"]
    assert not subprocess.run([*ruff, result.out], check=False).returncode


@pytest.mark.parametrize(
    "name", ["bag_offsets", "blind_query", "cache_cursor", "grid_cell", "nan_router", "topk_nan"]
)
def test_the_operators_need_only_torch_and_fail_in_the_last_line(name):
    case = importlib.import_module(name)
    *before, last = reduced(**case.build()).diagnosis.described.listing.lines
    scope = {"torch": torch, "F": nn.functional}
    exec("\n".join(before), scope)
    with pytest.raises((IndexError, RuntimeError), match=case.ERROR):
        exec(last, scope)


def test_operators_that_the_value_does_not_depend_on_are_left_out():
    def model(ids):
        noise = ids.float().sin().softmax(-1)
        return noise.sum() + torch.ones(10)[ids.cumsum(0)]

    text = "\n".join(reduced(model, torch.ones(30).long()).diagnosis.described.listing.lines)
    assert "cumsum" in text and not re.search("sin|softmax", text)


def test_bypassing_a_layer_never_makes_batch_norm_write_past_its_statistics(tmp_path):
    torch.manual_seed(0)
    head = nn.Conv1d(20_000, 2, 1), nn.BatchNorm1d(2), nn.AdaptiveAvgPool1d(1), nn.Sigmoid()
    inputs = torch.ones(2, 1, 3)
    inputs[1, 0, 2] = torch.nan
    model = nn.Sequential(nn.Conv1d(1, 20_000, 1), *head)
    bundle = {"model": model, "inputs": inputs, "loss_fn": nn.BCELoss()}
    report = shrink(bundle | {"targets": torch.ones(2, 2, 1)}, tmp_path).report
    assert report.test_verified
    assert "binary_cross_entropy" in report.operators[-1]


@given(st.data())
def test_a_tensor_reads_back_from_its_source(data):
    shape = data.draw(st.lists(st.integers(0, 9), max_size=3))
    dtype = data.draw(st.sampled_from([torch.int64, torch.int16, torch.bool, torch.bfloat16]))
    start, step, period = (data.draw(st.integers(low, 9)) for low in (-3, -2, 1))
    flat = start + step * torch.arange(torch.Size(shape).numel())
    flat = (flat % period if data.draw(st.booleans()) else flat).to(dtype)
    for at in data.draw(st.lists(st.integers(0, len(flat) - 1), max_size=3)) if len(flat) else ():
        flat[at] = torch.nan if dtype.is_floating_point else 77
    if source := of_tensor(flat.view(shape)):
        exec("\n".join(source.statements("x")), scope := {"torch": torch})
        torch.testing.assert_close(scope["x"], flat.view(shape), rtol=0, atol=0, equal_nan=True)
    else:
        assert len(flat) > 8


class KeepsNoArguments(nn.Module):
    def __init__(self, vocab, width=16):
        super().__init__()
        self.words, self.out = nn.Embedding(vocab + 2, width), nn.Linear(width, 3)
        nn.init.trunc_normal_(self.words.weight.detach().fill_(9))

    def forward(self, ids):
        return self.out(self.words(ids))


def test_a_constructor_is_named_only_if_it_builds_the_same_layers():
    step = assemble({"model": KeepsNoArguments(50, width=6), "inputs": torch.ones(1)})
    assert constructors_of(step)["model"].source.endswith("KeepsNoArguments(vocab=50, width=6)")
    step.model.extra = nn.ReLU()
    assert not constructors_of(step)


def test_expect_fixed_sees_a_fix_in_a_config_that_travels_with_the_test(tmp_path):
    (tmp_path / "sized.py").write_text(TAGGER)
    (tmp_path / "sizes.json").write_text("10")
    torch.save(torch.tensor([[1, 2], [10, 3]]), tmp_path / "batch.pt")
    words = ("batch.pt", "--code=sized.py", "--model=sized:Tagger", "--expect=fixed", "-o", "out")
    done = badbatch("shrink", *words, cwd=tmp_path)
    assert "passes once the failure is gone\n" in done.stdout, done.stdout + done.stderr
    assert "travel with it: sizes.json" in done.stdout
    (tmp_path / "alone").mkdir()
    shutil.copy(tmp_path / "out/test_reproducer.py", tmp_path / "alone")
    assert "test_model FAILED" in run_pytest(tmp_path / "alone").stdout
    (tmp_path / "sizes.json").write_text("11")
    assert "2 passed" in run_pytest(tmp_path, "out").stdout

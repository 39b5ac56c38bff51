"""Compiled code is captured whole, and replayed eagerly before it is replayed compiled."""

import json

import pytest
import torch
from torch import nn

from badbatch import capture, save
from badbatch.bundle.load import load
from badbatch.bundle.step.source import calling
from badbatch.bundle.wrappers import compiled_parts
from badbatch.contract.request import Request
from badbatch.hooks.compiling import options_of
from inprocess import reduced
from jobs import badbatch

SCRIPT = """\
import torch
from torch._dynamo.testing import CompileCounter

torch.set_num_threads(2)
model = torch.nn.Sequential(torch.nn.Embedding(320, 16), torch.nn.Linear(16, 320))
counter = CompileCounter()
counted = torch.compile(lambda model, ids: model(ids), backend=counter, fullgraph=True)

@torch.compile
def next_token(ids):
    return model(ids)[:, -1].argmax(-1)

with torch.no_grad():
    for _ in range(3):
        counted(model, ids := torch.randint(0, 320, (16, 64)))
    print("compiled", counter.frame_count, "time", flush=True)
    ids[15, 23] = 320
    next_token(ids)
"""


class Miscompiled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids + (ids == 7) * 100 if torch.compiler.is_compiling() else ids)


def test_run_catches_a_kernel_of_inductor_and_compiles_nothing_twice(tmp_path):
    (tmp_path / "decode.py").write_text(SCRIPT)
    done = badbatch("run", "-o", "out", "decode.py", cwd=tmp_path)
    assert done.returncode and "compiled 1 time" in done.stdout, done.stderr
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["cause"].startswith("inputs['ids'][15, 23] is 320") and report["test_verified"]
    assert not any("torch.compile" in note for note in report["notes"])


def test_the_options_of_each_compiled_part_are_read():
    inner = nn.Linear(2, 2)
    inner.compile(backend="eager", fullgraph=True)
    model = torch.compile(nn.Sequential(nn.ReLU(), inner), mode="reduce-overhead", dynamic=True)
    assert compiled_parts(nn.DataParallel(model)) == {
        "model": {"backend": "inductor", "dynamic": True, "options": {"triton.cudagraphs": True}},
        "model.1": {"backend": "eager", "fullgraph": True},
    }


@pytest.mark.skipif(torch.__version__ < "2.7", reason="cannot compile a function of torch's own")
def test_a_compiled_function_that_a_model_holds_is_saved_and_replayed_eagerly(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 2))
    model.squash = torch.compile(nn.functional.silu, backend="aot_eager", fullgraph=True)
    step = load(Request.of(save(tmp_path / "bundle.pt", model, torch.ones(1)))).step
    assert options_of(step.model.squash) == {"backend": "aot_eager", "fullgraph": True}
    assert "force_eager" in "".join(calling(step, "cpu"))


def test_a_failure_that_needs_the_compiler_is_shrunk_compiled():
    result = reduced(torch.compile(Miscompiled(10, 2), backend="eager"), torch.arange(10))
    assert result.inputs.tolist() == [7] and result.evidence == "observed"
    assert any("needs `torch.compile`" in note and "minifier" in note for note in result.notes)


def test_capture_takes_no_graph_from_a_script_that_compiles_many_models(tmp_path):
    from torch._dynamo.testing import CompileCounter

    counter, many = CompileCounter(), 12  # Dynamo keeps eight graphs for one function
    with capture(out=tmp_path):
        for number in range(many):
            forward = eval(f"lambda self, x: x + {number}")
            model = type("Adds", (nn.Module,), {"forward": forward})()
            torch.compile(model, backend=counter)(torch.ones(2))
    assert counter.frame_count == many

"""An error that badbatch caused is never reported as the user's bug."""

import os

import pytest
import torch
from torch import nn

import badbatch as package
from badbatch.bundle.user_code.sources import without_badbatch
from badbatch.contract.errors import BadbatchError
from badbatch.contract.failure import Failure, Kind
from badbatch.engine.reporting import report_of
from badbatch.replay.outcome import Outcome, TracedFailure
from files.forks import run_script
from inprocess import InProcessRunner, analysed, reduced
from jobs import badbatch, run_pytest, shrink

IDS = torch.tensor([1, 7, 2])


def is_checked():
    return torch._C._len_torch_dispatch_stack() > 0


def function_in(file, source):
    """A function whose frames name a file of badbatch."""
    scope = {}
    exec(compile(source, os.path.join(package.__path__[0], file), "exec"), scope)
    return scope["run"]


def test_an_error_that_only_the_checks_give_is_not_reproduced():
    def model(ids):
        assert not is_checked(), "no dispatch mode, please"

    report = report_of(analysed(model, IDS))
    assert (report.outcome, report.failure) == ("not_reproduced", None)
    assert "no dispatch mode, please" in report.notes[0]


def test_the_users_error_is_found_behind_one_that_the_checks_give():
    def model(ids):
        assert not is_checked()
        if 7 in ids:
            raise ValueError("seven")

    result = reduced(model, IDS)
    assert (result.failure.kind, result.inputs.tolist()) == ("ValueError", [7])


def test_a_step_that_only_the_checks_make_slow_is_no_hang():
    class SlowUnderChecks(InProcessRunner):
        def run(self, trial, timeout, stopped):
            if trial.conditions.guard:
                return Outcome(raised=TracedFailure(Failure(Kind.HANG), "hang"))
            return super().run(trial, timeout, stopped)

    report = report_of(analysed(nn.Embedding(10, 2), IDS, runner=SlowUnderChecks))
    assert (report.outcome, report.failure) == ("not_reproduced", None)


def test_a_bug_in_a_hook_is_an_internal_error():
    hook = function_in("hooks/broken.py", "def run(ids):\n    return {}['missing']")
    with pytest.raises(BadbatchError, match=r"broken\.py:2") as raised:
        analysed(lambda ids: hook(ids), IDS)
    assert raised.value.code == "internal"


BREAKS_THE_REPLAY = """\
import sys

def build():
    sys.modules["badbatch.replay.trial"].LoadedStep._adapts_to = None
    return abs
"""


def test_a_bug_around_the_step_is_no_crash(tmp_path):
    (tmp_path / "breaks.py").write_text(BREAKS_THE_REPLAY)
    with pytest.raises(BadbatchError, match=r"trial\.py") as raised:
        shrink({"model": "breaks:build", "inputs": IDS}, tmp_path, code=[tmp_path / "breaks.py"])
    assert raised.value.code == "internal"


@pytest.mark.parametrize(
    ("file", "body"),
    [
        ("hooks/wrapper.py", "return function(*arguments)"),
        ("processes/shadow_files.py", "return function(arguments[0])"),
    ],
)
def test_an_error_that_passes_through_badbatch_is_the_users(file, body):
    calling = function_in(file, f"def run(function, *arguments):\n    {body}")
    assert reduced(lambda ids: calling(os.fspath, ids), IDS).failure.kind == "TypeError"
    with pytest.raises(BadbatchError) as raised:
        analysed(lambda ids: calling(open, "no such file"), IDS)
    assert raised.value.code == "missing_resource"


@pytest.mark.parametrize(
    "source",
    [
        "import badbatch\ndef run():\n    with badbatch.guard():\n        return 7",
        "import os, badbatch as bb\nERROR = bb.BadInput\nrun = lambda: len(os.sep) + 6",
        "from badbatch import guard, save\nsave()\ndef run():\n    with guard():\n        return 7",
        "def run():\n    from badbatch import guard\n    with guard():\n        return 7",
    ],
)
def test_code_that_uses_badbatch_runs_as_written(source):
    exec(edited := without_badbatch(source), scope := {})
    assert scope["run"]() == 7 and edited.count("\n") == source.count("\n")


GUARDED = """\
import badbatch, torch

class Net(torch.nn.Embedding):
    def forward(self, ids):
        with badbatch.guard():
            return super().forward(ids)

badbatch.save("bundle.pt", Net(5, 2), torch.tensor([1, 7]))
"""


def test_a_model_that_guards_itself_gets_its_cause_and_its_test(tmp_path):
    (tmp_path / "train.py").write_text(GUARDED)
    run_script(tmp_path / "train.py")
    assert "inputs[1] is 7" in badbatch("shrink", "bundle.pt", cwd=tmp_path).stdout
    assert "1 passed" in run_pytest(tmp_path / "badbatch-out").stdout


SET_IN_A_LOOP = """\
import torch

SCALE = None
for SCALE_OF_EPOCH in (1, 2):
    SCALE = SCALE_OF_EPOCH

class Net(torch.nn.Module):
    def forward(self, ids):
        return ids * SCALE

torch.save({"model": Net(), "inputs": torch.ones(2)}, "bundle.pt")
"""
NEEDS_ITS_SECRET = """\
import badbatch, torch

def model(ids, password="hunter2"):
    if not password.isalnum():
        raise ValueError("wrong password")

badbatch.save("bundle.pt", model, torch.ones(2))
"""


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (SET_IN_A_LOOP, "`SCALE`, and the replay cannot run train.py:5"),
        (NEEDS_ITS_SECRET, "`password`"),
    ],
    ids=["sliced", "masked"],
)
def test_an_error_that_our_edit_of_the_script_may_explain_is_not_shrunk(script, said, tmp_path):
    (tmp_path / "train.py").write_text(script)
    run_script(tmp_path / "train.py")
    done = badbatch("shrink", "bundle.pt", "--code", "train.py", cwd=tmp_path)
    assert done.returncode == 2 and "no bug of yours" in done.stderr and said in done.stderr
    assert not (tmp_path / "badbatch-out/report.json").exists()

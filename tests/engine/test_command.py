"""`badbatch shrink`, as a user runs it."""

import importlib
import inspect
import json
import os
import pickle
import signal
import subprocess
import zipfile

import pytest
import torch

import misbehaving
from jobs import BADBATCH, badbatch, leave_an_earlier_result
from misbehaving import Lookup

CODE = inspect.getfile(misbehaving)
BAD_IDS = torch.tensor([[1, 2, 3], [4, 10, 6]])


def saved(folder, **bundle):
    torch.save({"model": Lookup(), "inputs": BAD_IDS, **bundle}, folder / "bundle.pt")
    return folder / "bundle.pt"


def test_shrinks_a_plain_pickle_with_zipped_code(tmp_path):
    (tmp_path / "bundle.pkl").write_bytes(pickle.dumps({"model": Lookup(), "inputs": BAD_IDS}))
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        archive.write(CODE, "project/misbehaving.py")
    done = badbatch("shrink", "bundle.pkl", "--code", "code.zip", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "inputs[1, 1] is 10; table (Embedding) takes 0 to 9" in done.stdout
    assert (tmp_path / "badbatch-out/test_reproducer.py").exists()


def test_a_healthy_batch_is_not_reproduced_and_leaves_only_the_reports(tmp_path):
    leave_an_earlier_result(out := tmp_path / "out")
    bundle = saved(tmp_path, inputs=BAD_IDS % 10)
    done = badbatch("shrink", bundle, "--code", CODE, "-o", "out", "--json", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert (done.returncode, report["outcome"]) == (1, "not_reproduced")
    assert any("loss_fn" in note for note in report["notes"])
    assert {path.name for path in out.iterdir()} == {"report.json", "report.md", "earlier"}
    assert next(out.glob("earlier/*/minimal.pt")).read_text() == "from an earlier run"


def cut_off(folder):
    path = saved(folder)
    path.write_bytes(path.read_bytes()[:900])


def needs_a_package(folder):
    saved(folder)
    (folder / "misbehaving.py").write_text("import no_such_package")


def lacks_the_class(folder):
    saved(folder)
    (folder / "misbehaving.py").write_text("")


@pytest.mark.parametrize(
    ("prepare", "flags", "words"),
    [
        (lambda _: None, [], "There is no file"),
        (lambda at: (at / "bundle.pt").touch(), [], "is empty"),
        (cut_off, [], "cut off"),
        (lambda at: (at / "bundle.pt").write_text("step 12: loss nan"), [], "cannot be loaded"),
        (
            lambda at: torch.save({"batch": 1}, at / "bundle.pt"),
            [],
            "no `model`. Its keys are: batch",
        ),
        (saved, [], "--code misbehaving.py"),
        (lacks_the_class, ["--code", "misbehaving.py"], "names `misbehaving.Lookup`"),
        (needs_a_package, ["--code", "misbehaving.py"], "install `no_such_package`"),
        (lambda at: saved(at, inputs={"a": 1, "b": 2}), ["--code", CODE], "do not fit"),
        (lambda at: saved(at, inputs=(BAD_IDS, BAD_IDS)), ["--code", CODE], "do not fit"),
        (saved, ["--code", CODE, "--axis", "rows=inputs:5"], "Choose from: inputs:0 (2)"),
        (saved, ["--code", CODE, "--device", "cuda:99"], "no device cuda:99"),
        (saved, ["--budget", "0"], "seconds above 0"),
    ],
)
def test_bad_input_gets_one_message_with_a_remedy(tmp_path, prepare, flags, words):
    prepare(tmp_path)
    done = badbatch("shrink", "bundle.pt", "--json", *flags, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
    assert len(done.stderr.splitlines()) == 2


def test_ctrl_c_returns_the_best_so_far(tmp_path):
    values = torch.zeros(4000, dtype=torch.long).index_fill(0, torch.tensor([3999]), 3)
    values[:2000] = 1  # each trial of the first half hangs, so the search is far from its end
    bundle = saved(tmp_path, model=misbehaving.FailsThreeWays(), inputs=values)
    command = [*BADBATCH, "shrink", bundle, "--code", CODE]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("finding axes") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 0
    report = json.loads((tmp_path / "badbatch-out/report.json").read_text())
    assert (report["minimal"], report["test_verified"]) == (False, True)


SEALED = """
import torch

class Sealed:
    def __init__(self, rows):
        self.text = repr(rows)

    def rows(self):
        return eval(self.text)

def model(sealed):
    return torch.zeros(3)[torch.tensor(sealed.rows())]
"""
ADAPTER = """
import badbatch
from sealed import Sealed

badbatch.register_adapter(Sealed, lambda x: {"rows": x.rows()}, lambda _, parts: Sealed(**parts))
"""


def test_an_adapter_in_the_code_is_used_and_left_out_of_the_test_file(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/sealed.py").write_text(SEALED)
    (tmp_path / "project/adapter.py").write_text(ADAPTER)
    monkeypatch.syspath_prepend(tmp_path / "project")
    sealed = importlib.import_module("sealed")
    bundle = saved(tmp_path, model=sealed.model, inputs=sealed.Sealed([0, 1, 2, 1, 7, 0]))
    done = badbatch("shrink", bundle, "--code", "project", "--json", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert (report["elements"]["after"], report["test_verified"]) == (1, True)
    assert "import badbatch" not in (tmp_path / "badbatch-out/test_reproducer.py").read_text()


def test_redact_zeroes_minimal_and_says_what_it_leaves(tmp_path):
    ids = torch.tensor([[1, 2, 3], [4, 10, 6]])
    bundle = saved(tmp_path, inputs=ids, targets=torch.ones(2, 3, 4), loss_fn=torch.nn.MSELoss())
    wide = {**os.environ, "COLUMNS": "200"}
    done = badbatch("shrink", bundle, "--code", CODE, "--redact", cwd=tmp_path, env=wide)
    minimal = torch.load(tmp_path / "badbatch-out/minimal.pt", weights_only=False)
    assert (minimal["inputs"].tolist(), minimal["targets"].tolist()) == ([[10]], [[[0] * 4]])
    assert "values of inputs;" in " ".join(done.stdout.split())


def test_a_spent_budget_returns_the_best_so_far(tmp_path):
    done = badbatch(
        "shrink", saved(tmp_path), "--code", CODE, "--budget", "1e-9", "--json", cwd=tmp_path
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["minimal"], report["test_verified"]) == (0, False, True)

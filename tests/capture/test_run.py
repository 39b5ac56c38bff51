import shlex
import subprocess
import sys
import textwrap

import pytest
from training import notes_of

from badbatch.cli import main
from badbatch.contract.report import Report
from jobs import badbatch, run_pytest

FAILS = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 4)

    def forward(self, ids):
        return self.words(ids)

model = Net()
for step in range(5):
    ids, labels = torch.arange(6), torch.tensor([0, 1, 2, 3, step + 2, 0])
    nn.functional.cross_entropy({output}, labels).backward()
"""

HEALTHY = """\
import sys, torch
print(__name__, __file__, sys.argv, sys.path, input(), sys.modules["__main__"].torch is torch)
try:
    torch.nn.Embedding(2, 2)(torch.tensor([2]))
except IndexError as error:
    print(repr(error))
print(*torch.utils.data.DataLoader(torch.arange(4), 2, num_workers=1))
for _ in range(2):
    x, grid = torch.ones(65536, 1, 1, 1), torch.zeros(65536, 1, 1, 2)
    print(torch.nn.functional.grid_sample(x, grid, align_corners=True).sum())
sys.exit(7)
"""


@pytest.mark.parametrize(
    ("output", "cause"), [("model(ids)", "targets[4] is 4"), ("model(ids) / 2", "[4] is 4")]
)
def test_a_failing_script_ends_with_its_cause(tmp_path, output, cause):
    (tmp_path / "train.py").write_text(FAILS.format(output=output))
    done = badbatch("run", "-o", "out", "train.py", cwd=tmp_path)
    assert done.returncode == 1 and "IndexError: Target 4 is out of bounds" in done.stderr
    assert all(text in done.stdout for text in (cause, "step 3", "train.py:15")), done.stderr
    assert Report.model_validate_json((tmp_path / "out/report.json").read_text()).test_verified
    assert "import badbatch" not in (tmp_path / "out/test_reproducer.py").read_text()


@pytest.mark.parametrize("command", [["tool.py"], ["-m", "tool"]])
def test_a_script_that_does_not_fail_runs_as_it_would_alone(tmp_path, command):
    (tmp_path / "tool.py").write_text(HEALTHY)
    command, options = [*command, "-o", "--", "--help"], {"cwd": tmp_path, "input": "typed\n"}
    alone = subprocess.run([sys.executable, *command], capture_output=True, text=True, **options)
    done = badbatch("run", *command, **options)
    assert (done.returncode, done.stdout) == (7, alone.stdout)
    assert done.stderr.count("badbatch: warning") == 1
    assert "tool.py:10, outside the model" in notes_of(tmp_path / "badbatch-out/bundle.pt")


def test_an_unrelated_error_is_its_traceback_and_one_line(tmp_path):
    (tmp_path / "tool.py").write_text("open('absent')")
    done = badbatch("run", "tool.py", cwd=tmp_path)
    alone = subprocess.run([sys.executable, "tool.py"], capture_output=True, cwd=tmp_path)
    *traceback, last = done.stderr.splitlines()
    assert (done.returncode, done.stdout, traceback) == (1, "", alone.stderr.decode().splitlines())
    assert last.startswith("badbatch: nothing was captured, since no nn.Module had been called")


LOADS = """\
import torch
from torch.utils.data import DataLoader

data = [(torch.ones(4), index % 3) for index in range(40)]
data[29] = torch.ones(4), 3
model = torch.nn.Linear(4, 3)
for x, y in DataLoader(data, 8, shuffle=True):
    torch.nn.functional.cross_entropy(model(x), y).backward()
"""

FIXES = {
    "the model": ("Linear(4, 3)", "Linear(4, 4)"),
    "the data": ("torch.ones(4), 3\n", "torch.ones(4), 2\n"),
    "the loop": ("    torch.nn.functional", "    if y.max() < 3: torch.nn.functional"),
    "a filter": ("model =", "del data[29:]\nmodel ="),
}


def test_the_regression_test_fails_until_any_fix(tmp_path):
    script = tmp_path / "it's train.py"
    script.write_text(LOADS)
    done = badbatch("run", "-o", "out", "--expect", "fixed", script.name, cwd=tmp_path)
    assert "found: dataset[29]" in done.stderr and "/badbatch/" not in done.stderr.split("wrote")[0]
    *_, scan, test = (shlex.split(line[16:]) for line in done.stdout.splitlines()[-2:])
    assert (scan, test) == (
        ["badbatch", "scan", "--quick", script.name],
        ["pytest", "out/test_regression.py"],
    )
    failed = run_pytest(tmp_path / "out", "test_regression.py")
    assert failed.returncode == 1 and "dataset[29]: batch[1] is 3" in failed.stdout
    script.write_text(LOADS.replace("model(x), y)", "model(x), misspelt)"))
    broken = run_pytest(tmp_path, test[1])
    assert broken.returncode == 1 and "NameError" in broken.stdout
    for name, (old, new) in FIXES.items():
        script.write_text(LOADS.replace(old, new))
        assert run_pytest(tmp_path, test[1]).returncode == 0, name


@pytest.mark.parametrize(
    ("flags", "said"),
    [(["--no-shrink"], "badbatch shrink out/bundle.pt"), (["--device", "cuda:63"], "is kept")],
)
def test_the_status_is_the_scripts_whatever_becomes_of_the_bundle(tmp_path, flags, said):
    leaves = f"try:\n{textwrap.indent(LOADS, '    ')}except IndexError:\n    raise SystemExit(9)"
    (tmp_path / "train.py").write_text(leaves)
    done = badbatch("run", "-o", "out", *flags, "train.py", cwd=tmp_path)
    assert done.returncode == 9 and said in done.stdout + done.stderr
    assert {each.name for each in (tmp_path / "out").iterdir()} == {"bundle.pt", "failures.jsonl"}


@pytest.mark.parametrize("command", [[], ["absent.py"]])
def test_a_missing_script_is_bad_input(command, capsys):
    assert main(["run", *command]) == 2
    assert capsys.readouterr().err.startswith("badbatch: There is no")

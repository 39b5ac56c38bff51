import subprocess
import sys

import pytest
from training import notes_of

from badbatch.cli import main
from badbatch.report import Report
from jobs import badbatch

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


def test_an_unrelated_error_is_only_its_traceback(tmp_path):
    (tmp_path / "tool.py").write_text("open('absent')")
    done = badbatch("run", "tool.py", cwd=tmp_path)
    alone = subprocess.run([sys.executable, "tool.py"], capture_output=True, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (1, "", alone.stderr.decode())


@pytest.mark.parametrize("command", [[], ["absent.py"]])
def test_a_missing_script_is_bad_input(command, capsys):
    assert main(["run", *command]) == 2
    assert capsys.readouterr().err.startswith("badbatch: There is no")

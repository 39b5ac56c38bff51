"""`badbatch.shrink`, on live objects."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import badbatch
import misbehaving

SCRIPT = """
import torch, badbatch
from torch import nn

print("started")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.norm(x))

net, x, labels = Net(), torch.randn(16, 4), torch.zeros(16, dtype=torch.long)
labels[11] = 3
live = lambda: [*net.state_dict().values(), x, labels, torch.get_rng_state()]
before = [each.clone() for each in live()]
report = badbatch.shrink(net, x, targets=labels, loss_fn=nn.CrossEntropyLoss(), backward=True)
assert all(map(torch.equal, before, live())) and net.training and net.head.weight.grad is None
assert isinstance(report, badbatch.Report) and report.test_verified
print(report)
"""


def test_a_script_with_no_main_guard_runs_once_and_keeps_its_objects(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("started") == 1
    assert "targets[11] is 3" in done.stdout
    assert done.stdout.endswith("pytest badbatch-out/test_reproducer.py\n")


def test_a_dict_with_a_class_that_has_no_file_shrinks_from_any_thread(tmp_path, capsys):
    cell = {"__name__": "__main__", "torch": torch}
    exec("class Pick:\n    def __call__(self, ids): return torch.zeros(3)[ids]", cell)
    bundle = {"model": cell["Pick"](), "inputs": torch.tensor([0, 1, 7, 2])}
    with ThreadPoolExecutor() as pool:
        report = pool.submit(badbatch.shrink, bundle, out=tmp_path, quiet=True).result()
    assert report.elements.after == 1 and "inputs[2] is 7" in report._repr_html_()
    assert capsys.readouterr() == ("", "")


def test_a_path_takes_the_flags_of_the_command(bundle, tmp_path):
    report = badbatch.shrink(bundle, code=misbehaving.__file__, axis="rows=inputs:0", out=tmp_path)
    assert [(axis.name, axis.kept) for axis in report.axes] == [("rows", [(1, 2)])]
    stored = badbatch.Report.model_validate_json((tmp_path / "report.json").read_text())
    assert str(report).startswith(str(stored))


@pytest.mark.parametrize(
    ("arguments", "keywords", "words"),
    [
        ((abs,), {}, "no inputs"),
        ((abs, [1]), {"labels": [1]}, "no key `labels`"),
        ((abs, [1]), {"budget": "long"}, "seconds above 0"),
        (("bundle.pt",), {"backward": True}, "already saved"),
        (("bundle.pt",), {"model_kwargs": {"act": abs}}, "JSON"),
    ],
)
def test_a_wrong_call_is_bad_input(arguments, keywords, words):
    with pytest.raises(badbatch.BadInput, match=words):
        badbatch.shrink(*arguments, **keywords)


def test_every_public_name_resolves():
    assert all(getattr(badbatch, name).__name__ == name for name in badbatch.__all__)

"""A user's project in a folder, and the commands that they would run in it."""

import json
import os
import textwrap

from jobs import badbatch

# 3 classes and 40 rows, of which row `bad` has the label 9.
HEAD = """\
import os, sys, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
def data(bad=None, n=40):
    y = torch.arange(n) % 3
    if bad is not None:
        y[bad] = 9
    return TensorDataset(torch.randn(n, 4), y)
model = nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), 0.1)
def step(x, y):
    loss = nn.functional.cross_entropy(model(x), y)
    opt.zero_grad(); loss.backward(); opt.step()
"""


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))


def write_script(folder, body):
    put(folder / "train.py", HEAD + textwrap.dedent(body))


def scan(folder, *arguments, **settings):
    """Returns the exit status, the result, and the indices that it lists."""
    done = badbatch("scan", "--json", "train.py", *arguments, cwd=folder, env=os.environ | settings)
    assert done.stdout, done.stderr
    result = json.loads(done.stdout)
    return done.returncode, result, [each["index"] for each in result["samples"]]


def contents(folder):
    """Returns all that a folder holds but badbatch's results, with each file's mode and time."""
    found = {}
    for path in folder.rglob("*"):
        if "badbatch-out" not in path.parts:
            status = path.lstat()
            is_file = path.is_file() and not path.is_symlink()
            state = (path.read_bytes(), status.st_mtime_ns) if is_file else path.is_symlink()
            found[str(path.relative_to(folder))] = status.st_mode, state
    return found

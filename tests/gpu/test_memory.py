"""`badbatch run` keeps none of a job's GPU memory in use."""

import subprocess
import sys

import pytest

from jobs import badbatch

pytestmark = pytest.mark.gpu

PRINTS_ITS_PEAKS = """\
import gc, torch
from torch import nn
from torch.nn import functional as F

gc.disable()  # or a cycle that holds a tensor would show only now and then

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(2048, 8), nn.Linear(8, 2048)

    def forward(self, ids):
        self.hidden = self.words(ids).repeat(1, 64).detach()
        return self.head(self.words(ids))

def inline(model, ids):
    F.cross_entropy(model(ids), ids).backward()

def in_a_function(model, ids):
    def loss():
        logits = model(ids)
        return nn.CrossEntropyLoss()(logits.float() / 2, ids)
    loss().backward()

def with_a_metric(model, ids):
    loss = model(ids).log_softmax(1).gather(1, ids[:, None]).mean()
    loss.backward()

def evaluation(model, ids):
    with torch.no_grad():
        F.cross_entropy(model(ids), ids).item()

def wrapped(model, ids):
    inline(nn.DataParallel(model), ids)

for step in (inline, in_a_function, wrapped, with_a_metric, evaluation):
    torch.cuda.reset_peak_memory_stats()
    model = Net().cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for ids in torch.utils.data.DataLoader(torch.arange(3 * 1024) % 2048, 1024):
        step(model, ids.cuda())
        optimizer.step()
    del model, optimizer
    print(torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated())
"""
SLACK = 64 << 10  # for a few scalars, and one batch's ids. The logits take 8 MiB


def test_the_peak_and_what_stays_are_as_under_python(tmp_path):
    (tmp_path / "train.py").write_text(PRINTS_ITS_PEAKS)
    alone = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path).split()
    ours = badbatch("run", "train.py", cwd=tmp_path).stdout.split()
    assert [*map(int, ours)] == pytest.approx([*map(int, alone)], abs=SLACK)

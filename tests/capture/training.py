"""A small model, its batches, and a way to read what capture wrote."""

import sys

import torch
from torch import nn

from badbatch.batch.layout import Layout
from badbatch.bundle.load import load
from badbatch.bundle.user_code.pickling import GENERATED
from badbatch.contract.request import Request
from badbatch.engine.deadline import Deadline
from badbatch.engine.load import Job
from badbatch.engine.pipeline import analyse
from badbatch.engine.reporting import report_of
from badbatch.replay.device import cpu
from inprocess import InProcessRunner, reduced

WORDS, CLASSES = 50, 4


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, 8)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(8, CLASSES))

    def forward(self, ids):
        return self.head(self.words(ids).mean(1))


def batches(word=0, label=0, count=4):
    """The third holds `word` and `label`, in row 2."""
    generator = torch.Generator().manual_seed(0)
    for number in range(1, count + 1):
        ids = torch.randint(WORDS, (6, 5), generator=generator)
        labels = torch.randint(CLASSES, (6,), generator=generator)
        if number == 3:
            ids[2, 1], labels[2] = word, label
        yield ids, labels


def train(model, data, loss=nn.functional.cross_entropy):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for ids, labels in data:
        optimizer.zero_grad()
        loss(model(ids), labels).backward()
        optimizer.step()


def loaded(path):
    sys.modules.pop(GENERATED, None)  # or it would be that of an earlier test's bundle
    return load(Request(bundle=str(path), out=""))


def opened(path):
    return loaded(path).step


def notes_of(path):
    return " ".join(loaded(path).notes)


def reported(path, **options):
    """Returns the report on a bundle, with all that capture has recorded in it."""
    bundle = loaded(path)
    layout = Layout.of(bundle.step.batch_tree())
    job = Job(Request.of(path, **options), bundle, layout, None, cpu())
    return report_of(analyse(job, InProcessRunner, Deadline(), lambda _: None))


def shrunk(path):
    keys = ("model", "inputs", "targets", "loss_fn", "step", "backward", "rng_state", "autocast")
    stored = opened(path).stored
    return reduced(**{key: stored[key] for key in keys if key in stored})

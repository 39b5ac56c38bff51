"""Models that do to their process what a bad kernel can."""

import importlib
import os
import sys
import time
import traceback
from pathlib import Path

import torch
from torch import nn


class Hangs(nn.Module):
    def forward(self, values):
        while (values == 7).any():
            time.sleep(0.05)
        return values


class FailsThreeWays(nn.Module):
    """Without row 0, a 1 hangs and a 2 kills the process. The bug is the 3."""

    def forward(self, values):
        seen = set(values.tolist())
        if 3 in seen:
            raise ValueError("a three")
        if 2 in seen:
            os._exit(5)
        if 1 in seen:
            time.sleep(600)


CALLS = []


class CountsInAGlobal(nn.Module):
    """No snapshot of the model reaches its count, so in a used process any input fails."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(12, 2)

    def forward(self, values):
        CALLS.extend(values.tolist())
        return self.table(torch.tensor(len(CALLS)))


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)

    def forward(self, ids):
        return self.table(ids)


class NeedsItsWeights(nn.Module):
    """The bad index comes out of 2 MB of weights. Zeros and new weights give a good one."""

    def __init__(self):
        super().__init__()
        self.scores = nn.Embedding(5000, 100)
        self.scores.weight.data[:, 0] += 5
        self.table = nn.Embedding(3, 2)

    def forward(self, ids):
        return self.table(self.scores(ids).argmax(-1))


class RaisesText(nn.Module):
    def __init__(self, text):
        super().__init__()
        self.text = text

    def forward(self, batch):
        if any(bool(value.any()) for value in batch.values()):
            raise ValueError(self.text)


class FailsOnce(nn.Module):
    def __init__(self, mark):
        super().__init__()
        self.mark = mark

    def forward(self, values):
        if not self.mark.exists():
            self.mark.touch()
            raise ValueError("bad luck")


class LoggedLookup(nn.Module):
    """Writes down each process that runs it."""

    def __init__(self, log):
        super().__init__()
        self.table, self.log = nn.Embedding(10, 2), str(log)

    def forward(self, ids):
        with open(self.log, "a") as log:
            print(os.getpid(), file=log)
        return self.table(ids)


class Unchecked(nn.Module):
    """Ignores ids past its table, unless there are `fatal` of them."""

    def __init__(self, fatal):
        super().__init__()
        self.table, self.fatal = nn.Embedding(10, 2), fatal

    def forward(self, ids):
        try:
            return self.table(ids)
        except IndexError:
            if (ids >= 10).sum() >= self.fatal:
                raise RuntimeError("CUDA error: an illegal memory access was encountered") from None
            return None


def starts_threads(log):
    """A factory after which no fork is safe. It writes down who called it."""
    torch.set_num_threads(2)
    with open(log, "a") as stream:
        print(*(Path(x.filename).stem for x in traceback.extract_stack()), file=stream)
    return nn.Embedding(10, 2).cuda()


class SlowThenWrong(nn.Module):
    """Takes 0.5 s for each row before it looks any of them up."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 2)

    def forward(self, ids):
        time.sleep(0.5 * len(ids) * (len(ids) > 8))
        return self.table(ids)


class WarnsThenAborts(nn.Module):
    def forward(self, values):
        os.write(2, b"warning: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED, trying another plan\n")
        os.write(2, b"step 1 of 10\n")
        if (values == 7).any():
            os.abort()


class ShopLookup(Lookup):
    def forward(self, frame):
        return self.table(torch.tensor(frame["shop"].tolist()))


class WaitsForAFile(nn.Embedding):
    """Holds up the search until the file exists, and then reads all of its weights."""

    def __init__(self, file, width):
        super().__init__(10, width)
        self.file = str(file)

    def forward(self, ids):
        while len(ids) == 1 and not os.path.exists(self.file):
            time.sleep(0.01)
        return self.weight.sum() + super().forward(ids)


class ImportsLate(Lookup):
    """Imports a module as it runs, and notes each process that did not have it yet."""

    def __init__(self, log, module):
        super().__init__()
        self.log, self.module = str(log), module

    def forward(self, ids):
        if self.module not in sys.modules:
            with open(self.log, "a") as log:
                print(os.getpid(), file=log)
            importlib.import_module(self.module)
        return super().forward(ids)

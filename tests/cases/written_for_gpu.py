"""Models whose code takes a GPU for granted."""

import ctypes

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.device = torch.device("cuda:3")
        self.words = nn.Embedding(10, 4)

    def forward(self, ids):
        shift = torch.ones(1, dtype=torch.long, device=self.device)
        with torch.autocast("cuda"):
            hidden = self.words(ids.cuda() + shift)
        torch.cuda.synchronize()
        return hidden


class Packs(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(10, 4)

    def forward(self, ids, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(ids, lengths, True, enforce_sorted=False)
        return self.words(packed.data)


class Unpacks(Packs):
    def forward(self, packed):
        return self.words(packed.data)


def build():
    return nn.Embedding(10, 4).cuda()


class FailsOnDraw(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        if torch.rand((), device=x.device).item() == self.draw:
            raise ValueError("the unlucky number")


def wide(megabytes):
    """A factory that puts an embedding and `megabytes` of other weights on the GPU."""
    layers = (nn.Linear(1024, 1024, bias=False) for _ in range(megabytes // 4))
    return nn.Sequential(nn.Embedding(10, 1024), *layers).cuda()


def evaluate(model, ids):
    with torch.no_grad():
        return model(ids)


def starts_the_driver():
    """A factory that starts CUDA behind torch's back, as CuPy does."""
    assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    return nn.Embedding(10, 4)


class NeedsTheHost(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(10, 4)

    def forward(self, ids):
        return self.words(torch.from_numpy(ids.numpy() + 1))

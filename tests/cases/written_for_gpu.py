"""Models whose code takes a GPU for granted."""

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


def build():
    return nn.Embedding(10, 4).cuda()


class OwnKernel(nn.Module):
    """The guard cannot see into a kernel that is compiled at run time."""

    SOURCE = "template <typename T> T bin(T x) { assert(x < 256); return x; }"

    def forward(self, x):
        return torch.cuda.jiterator._create_jit_fn(self.SOURCE)(x)


class FailsOnDraw(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        if torch.rand((), device=x.device).item() == self.draw:
            raise ValueError("the unlucky number")

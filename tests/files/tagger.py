"""A model with tied weights, and a batch with one id that is past its table."""

import torch
from torch import nn

IDS = torch.tensor([[1, 2, 3], [4, 10, 6]])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)
        self.head = nn.Linear(4, 10)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


def trained():
    model = Tagger()
    with torch.no_grad():
        model.table.weight.copy_(torch.arange(40.0).view(10, 4))
        model.head.bias.fill_(7)
    return model

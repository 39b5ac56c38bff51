"""A part-of-speech tagger whose tokenizer has learned a word that its embedding has not."""

import torch
from torch import nn

WORDS, TAGS = 8000, 17


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, 16)
        self.lstm = nn.LSTM(16, 32, batch_first=True, bidirectional=True)
        self.tags = nn.Linear(64, TAGS)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        hidden, _ = self.lstm(self.words(ids))
        return self.tags(hidden).transpose(1, 2)

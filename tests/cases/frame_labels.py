"""A phone recogniser gets one frame label from past the end of its inventory.

The waveform has 160 samples for each label, so the two share an axis without sharing a size, and
`samples` counts along the waveform and not along the labels.
"""

import torch
from torch import nn

ERROR = "Target 48 is out of bounds"
CAUSE = "targets[3, 61] is 48, and there are 40 phones"
BLAME = ""
KEEPS = [3, 61]

HOP = 160


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames = nn.Conv1d(1, 32, HOP, stride=HOP)
        self.head = nn.Conv1d(32, 40, 3, padding=1)

    def forward(self, waveform, samples):
        if int(samples.max()) > waveform.shape[1]:
            raise ValueError("a clip is longer than the batch")
        heard = torch.arange(waveform.shape[1]) < samples[:, None]
        return self.head(self.frames((waveform * heard)[:, None]).relu())


def build():
    torch.manual_seed(0)
    frames = torch.tensor([100, 72, 90, 85, 64, 97])
    samples = frames * HOP
    waveform = torch.randn(6, 100 * HOP) * (torch.arange(100 * HOP) < samples[:, None])
    labels = torch.randint(0, 40, (6, 100)).masked_fill(torch.arange(100) >= frames[:, None], -100)
    labels[3, 61] = 48
    inputs = (waveform, samples)
    return {
        "model": Recogniser(),
        "inputs": inputs,
        "targets": labels,
        "loss_fn": nn.CrossEntropyLoss(),
    }


def smallest():
    bundle = build()
    inputs = (bundle["inputs"][0][3:4, 61 * HOP : 62 * HOP], torch.tensor([HOP]))
    return {**bundle, "inputs": inputs, "targets": bundle["targets"][3:4, 61:62]}

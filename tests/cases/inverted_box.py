"""A layout model embeds each word's width, and one box has its corners swapped.

Every value in the batch is in range: the bad index is a difference of two. The words come as a
list of lists of text beside the tensors, and the batch has as many rows as a box has numbers.
"""

import torch
from torch import nn

ERROR = "index out of range"
CAUSE = "bbox[2, 57] has x1 < x0, so its width is negative"
BLAME = "layout.widths"
KEEPS = [2, 57]


class Layout(nn.Module):
    def __init__(self):
        super().__init__()
        self.xs, self.ys = nn.Embedding(1001, 32), nn.Embedding(1001, 32)
        self.widths, self.heights = nn.Embedding(1001, 32), nn.Embedding(1001, 32)

    def forward(self, bbox):
        corner = self.xs(bbox[..., 0]) + self.ys(bbox[..., 1])
        width, height = bbox[..., 2] - bbox[..., 0], bbox[..., 3] - bbox[..., 1]
        return corner + self.widths(width) + self.heights(height)


class FormReader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.layout = nn.Embedding(4000, 32), Layout()
        self.head = nn.Linear(32, 7)

    def forward(self, input_ids, bbox, words):
        tags = self.head(self.words(input_ids) + self.layout(bbox)).argmax(-1).tolist()
        return [dict(zip(page, row, strict=True)) for page, row in zip(words, tags, strict=True)]


def build():
    torch.manual_seed(0)
    corner = torch.randint(0, 900, (4, 128, 2))
    bbox = torch.cat([corner, corner + torch.randint(1, 100, (4, 128, 2))], dim=2)
    bbox[2, 57] = torch.tensor([640, 200, 590, 214])
    words = [[f"w{page}-{word}" for word in range(128)] for page in range(4)]
    inputs = {"input_ids": torch.randint(0, 4000, (4, 128)), "bbox": bbox, "words": words}
    return {"model": FormReader(), "inputs": inputs}


def smallest():
    bundle = build()
    inputs = {name: bundle["inputs"][name][2:3, 57:58] for name in ("input_ids", "bbox")}
    return {**bundle, "inputs": {**inputs, "words": [["w2-57"]]}}

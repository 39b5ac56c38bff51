"""A box whose centre lies just past the right edge lands in a grid cell that is not there.

Boxes of all images are rows of one float table: image number, class, x, y, width, height. The
index is computed from a float, and its limit follows the image's size. Dropping an image without
renumbering the table makes the very same operator fail on its first index instead.
"""

import torch
from torch import nn
from torch.nn import functional as F

ERROR = r"out of bounds for dimension 3"
CAUSE = "boxes[23, 2] is 1.004, and a centre must be below 1"
BLAME = "assign"
SAYS = [r"\[23, 2\]", r"1\.004"]
KEEPS = [23]


class Assign(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("anchors", torch.tensor([0.05, 0.15, 0.3]))

    def forward(self, scores: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        height, width = scores.shape[2:]
        anchor = (boxes[:, 4:].mean(1, keepdim=True) - self.anchors).abs().argmin(1)
        wanted = torch.zeros_like(scores)
        wanted[
            boxes[:, 0].long(), anchor, (boxes[:, 3] * height).long(), (boxes[:, 2] * width).long()
        ] = 1
        return F.binary_cross_entropy_with_logits(scores, wanted)


class Yolo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = [(3, 8), (8, 8), (8, 3)]
        self.body = nn.Sequential(*(nn.Conv2d(a, b, 3, stride=2, padding=1) for a, b in sizes))
        self.assign = Assign()

    def forward(self, images: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        return self.assign(self.body(images), boxes)


def build() -> dict:
    torch.manual_seed(0)
    owner = torch.arange(8).repeat_interleave(torch.tensor([4, 7, 2, 5, 3, 6, 1, 9])).float()
    boxes = torch.cat(
        [owner[:, None], torch.zeros(37, 1), torch.rand(37, 2), 0.3 * torch.rand(37, 2)], 1
    )
    boxes[23, 2] = 1.004
    return {"model": Yolo(), "inputs": (torch.rand(8, 3, 104, 104), boxes)}


def smallest() -> dict:
    bundle = build()
    images, boxes = bundle["inputs"]
    box = boxes[23:24].clone()
    box[0, 0] = 0
    return {**bundle, "inputs": (images[5:6, :, :1, :1].clone(), box)}


def fix(bundle: dict) -> None:
    bundle["inputs"][1][:, 2:4].clamp_(max=0.9999)

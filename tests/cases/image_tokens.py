"""A vision-language prompt holds one more image placeholder than its image has features.

No single token is bad: the row needs all five placeholders. The count is over the whole batch, so
cutting the images apart from their prompts fakes the failure with healthy rows.
"""

import torch
from torch import nn
from torch.nn import functional as F

ERROR = "Number of elements of source < number of ones in mask"
CAUSE = "row 7 has 5 placeholders, and its image gives 4 features"
BLAME = ""
KEEPS = [7]

PLACEHOLDER = 3


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 24, 8, stride=8)
        self.words = nn.Embedding(900, 24)
        self.head = nn.Linear(24, 900)

    def forward(self, pixel_values, input_ids, attention_mask):
        features = F.adaptive_avg_pool2d(self.patches(pixel_values), 2).flatten(2).transpose(1, 2)
        text = self.words(input_ids)
        slots = (input_ids == PLACEHOLDER)[..., None].expand_as(text)
        mixed = text.masked_scatter(slots, features) * attention_mask[..., None]
        return self.head(mixed + features.mean(1, keepdim=True))


def build():
    torch.manual_seed(0)
    ids = torch.randint(10, 900, (12, 40))
    ids[:, 1:5] = PLACEHOLDER
    ids[7, 29] = PLACEHOLDER
    inputs = {
        "pixel_values": torch.randn(12, 3, 64, 64),
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
    }
    return {"model": Captioner(), "inputs": inputs}


def smallest():
    bundle = build()
    inputs = {name: x[7:8] for name, x in bundle["inputs"].items()}
    inputs["pixel_values"] = inputs["pixel_values"][..., :8, :8]
    for name in ("input_ids", "attention_mask"):
        inputs[name] = inputs[name][:, [1, 2, 3, 4, 29]]
    return {**bundle, "inputs": inputs}

"""A tagger's batch has as many rows as positions, and one tag is past the last class.

Sizes cannot tell rows from positions. The loss is flattened, so ids, mask and tags run on after
cuts that no longer agree. A valid result keeps all three at one shape.
"""

import torch
from transformers import DistilBertConfig, DistilBertForTokenClassification

ERROR = "Target 5 is out of bounds"
CAUSE = "labels[11, 4] is 5, and the head has 5 classes"
BLAME = ""
SAYS = [r"\[11, 4\]"]
ROWS = [11]
KEEPS = [11, 4]
AXES = 2


def build() -> dict:
    torch.manual_seed(0)
    config = DistilBertConfig(
        vocab_size=100, dim=8, hidden_dim=8, n_layers=1, n_heads=2, num_labels=5
    )
    model, labels = DistilBertForTokenClassification(config), torch.randint(0, 5, (16, 16))
    labels[11, 4] = 5
    mask = (torch.arange(16) < torch.randint(7, 17, (16, 1))).long()
    ids, labels = torch.randint(1, 100, (16, 16)) * mask, labels.masked_fill(mask == 0, -100)
    return {"model": model, "inputs": {"input_ids": ids, "attention_mask": mask, "labels": labels}}


def smallest() -> dict:
    bundle = build()
    return {**bundle, "inputs": {name: x[11:12, 4:5] for name, x in bundle["inputs"].items()}}

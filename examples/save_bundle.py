"""Saves a batch of 32,768 tokens, one of which breaks the tagger: save_bundle.py FILE"""

import sys

import torch
from tagger import TAGS, WORDS, Tagger

torch.manual_seed(0)
ids = torch.randint(WORDS, (256, 128))
ids[171, 37] = WORDS + 3

bundle = {
    "model": Tagger(),
    "inputs": (ids,),
    "targets": torch.randint(TAGS, ids.shape),
    "loss_fn": torch.nn.CrossEntropyLoss(),
}
torch.save(bundle, sys.argv[1])

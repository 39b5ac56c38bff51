"""Draws the padded rows of a batch of sequences."""

import random

import torch
from torch import Tensor

# RoBERTa counts its positions from 2, so a row this far below the table's size fits every model.
SPARE_POSITIONS = 2
OF_TOKENS = ("id", "label", "marker", "wrapped ids", "two faults")  # faults of any such batch


def real_places(rng: random.Random, positions: int, fault: str, on_left: bool = False) -> Tensor:
    """Returns `[rows, length]`, True outside the padding. For `length`, one row is too long."""
    lengths = [rng.randint(2, positions - SPARE_POSITIONS) for _ in range(rng.randint(1, 9))]
    if fault == "length":
        lengths[rng.randrange(len(lengths))] = positions + rng.randint(1, 12)
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return real.flip(1) if on_left else real


def padded(real: Tensor, low: int, high: int, filler: int) -> Tensor:
    return torch.randint(low, high, real.shape).masked_fill(~real, filler)

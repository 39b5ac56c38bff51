"""Draws a batch of images, with targets for classifying, tagging or segmenting them."""

import random

import torch
from torch import Tensor, nn

from benchmarks.accuracy.models.heads import ImageTagger
from benchmarks.accuracy.subject import TARGETS, Subject, path_of

IMAGES = path_of("images")


def pixels(rng: random.Random, side: int | None = None) -> Tensor:
    """Returns images of `side` by `side`, or else of drawn sizes, padded with zeros."""
    height, width = (side or 8 * rng.randint(3, 6) for _ in range(2))
    images = torch.randn(rng.randint(1, 6), 3, height, width)
    for image in images[1:]:
        image[:, rng.randint(height // 2, height) :] = 0
        image[:, :, rng.randint(width // 2, width) :] = 0
    return images


def with_loss(model: nn.Module, images: Tensor, classes: int, fault: str) -> Subject:
    """Pairs a model that takes `images` with the targets and the loss that can show `fault`."""
    rows, _, height, width = images.shape
    loss_fn: nn.Module = nn.CrossEntropyLoss()
    if fault == "NaN":
        model, loss_fn = ImageTagger(model), nn.BCELoss()
        targets, axes = torch.randint(0, 2, (rows, classes)).float(), "b."
    elif fault == "void pixel":
        targets, axes = torch.randint(0, classes, (rows, height, width)), "bhw"
    else:
        targets, axes = torch.randint(0, classes, (rows,)), "b"
    return Subject(
        model,
        {IMAGES: images, TARGETS: targets},
        {IMAGES: "b.hw", TARGETS: axes},
        loss_fn,
        classes=classes,
        features=IMAGES,
    )

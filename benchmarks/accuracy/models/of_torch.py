"""Small models that are put together from layers of `torch.nn`."""

import random

import torch
from torch import Tensor, nn

from benchmarks.accuracy.models import images
from benchmarks.accuracy.models.heads import Pool
from benchmarks.accuracy.models.padding import OF_TOKENS, padded, real_places
from benchmarks.accuracy.subject import TARGETS, Architecture, Subject, path_of

WIDTH = 8
TOKENS, MASK = path_of("tokens"), path_of("mask")


class Mixer(nn.Module):
    """One layer over `[rows, length, width]`."""

    def __init__(self, rng: random.Random) -> None:
        super().__init__()
        self.layer = rng.choice(
            [
                nn.Linear(WIDTH, WIDTH),
                nn.LayerNorm(WIDTH),
                nn.Dropout(0.1),
                nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
                nn.GRU(WIDTH, WIDTH, batch_first=True),
                nn.MultiheadAttention(WIDTH, 2, batch_first=True),
            ]
        )

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        if isinstance(self.layer, nn.MultiheadAttention):
            return x + self.layer(x, x, x, key_padding_mask=~real)[0]
        if isinstance(self.layer, nn.Conv1d):
            return self.layer(x.transpose(1, 2)).transpose(1, 2)
        return self.layer(x)[0] if isinstance(self.layer, nn.GRU) else self.layer(x)


class SequenceModel(nn.Module):
    def __init__(
        self, rng: random.Random, embed: nn.Module, positions: int, head: nn.Module, pools: bool
    ) -> None:
        super().__init__()
        self.length_first, self.hidden = rng.random() < 0.25, rng.random() < 0.3
        self.embed, self.positions, self.head = embed, nn.Embedding(positions, WIDTH), head
        self.mixers = nn.ModuleList(Mixer(rng) for _ in range(rng.randint(1, 3)))
        self.pool = Pool(WIDTH, by_attention=rng.random() < 0.5) if pools else None

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        real = ~mask if self.hidden else mask
        x = self.embed(tokens.transpose(0, 1) if self.length_first else tokens)
        x = x + self.positions(torch.arange(x.shape[1]))
        for mixer in self.mixers:
            x = mixer(x, real)
        return self.head(self.pool(x, real)) if self.pool else self.head(x).transpose(1, 2)


class ConvNet(nn.Module):
    def __init__(self, rng: random.Random, classes: int, segments: bool) -> None:
        super().__init__()
        extras = [nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.Tanh(), nn.Conv2d(4, 4, 3, padding=1)]
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), *rng.sample(extras, 2))
        pooled = [nn.AvgPool2d(rng.randint(1, 3)), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        self.head = nn.Sequential(nn.Conv2d(4, classes, 1), *([] if segments else pooled))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images))


def _sequences(rng: random.Random, fault: str) -> Subject:
    words, positions, classes = rng.randint(20, 300), rng.randint(8, 24), rng.randint(2, 9)
    real = real_places(rng, positions, fault)
    embed: nn.Module = nn.Embedding(words, WIDTH)
    tokens, token_axes = padded(real, 1, words, 0), "bl"
    if fault == "NaN":
        embed = nn.Linear(5, WIDTH)
        tokens, token_axes = torch.randn(*real.shape, 5) * real[..., None], "bl."
    head: nn.Module = nn.Linear(WIDTH, classes)
    loss_fn: nn.Module = nn.CrossEntropyLoss()
    if fault in ("NaN", "masked row"):
        head, loss_fn = nn.Sequential(head, nn.Sigmoid()), nn.BCELoss()
        targets, target_axes = torch.randint(0, 2, (len(real), classes)).float(), "b."
    elif rng.random() < 0.5:
        targets, target_axes = torch.randint(0, classes, (len(real),)), "b"
    else:
        targets, target_axes = padded(real, 0, classes, -100), "bl"
    model = SequenceModel(rng, embed, positions, head, pools=target_axes != "bl")
    if model.length_first:
        tokens, token_axes = tokens.transpose(0, 1).contiguous(), "lb" + token_axes[2:]
    return Subject(
        model.train(rng.random() < 0.5),
        {TOKENS: tokens, MASK: ~real if model.hidden else real, TARGETS: targets},
        {TOKENS: token_axes, MASK: "bl", TARGETS: target_axes},
        loss_fn,
        tables={TOKENS: words},
        classes=classes,
        positions=positions,
        features=TOKENS,
        mask=MASK,
        hidden=model.hidden,
    )


def _images(rng: random.Random, fault: str) -> Subject:
    classes = rng.randint(2, 9)
    model = ConvNet(rng, classes, segments=fault == "void pixel").train(rng.random() < 0.5)
    return images.with_loss(model, images.pixels(rng), classes, fault)


ARCHITECTURES = (
    Architecture("sequences", (*OF_TOKENS, "range", "length", "NaN", "masked row"), _sequences),
    Architecture("images", ("label", "range", "void pixel", "NaN"), _images),
)

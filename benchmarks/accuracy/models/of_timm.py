"""Image models of timm, narrowed, with random weights."""

import random
from functools import partial
from typing import Any

import timm
from torch import Tensor, nn

from benchmarks.accuracy.models import images
from benchmarks.accuracy.models.heads import Segmenter
from benchmarks.accuracy.subject import Architecture, Subject

_CONVOLUTIONAL: dict[str, dict[str, Any]] = {
    "resnet10t": {"channels": (8, 8, 16, 16)},
    "mobilenetv3_small_050": {},
    "test_efficientnet": {},
    "test_byobnet": {},
    "convnext_atto": {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)},
}
_OF_ONE_SIZE: dict[str, dict[str, Any]] = {
    "vit_tiny_patch16_224": {"img_size": 32, "embed_dim": 24, "depth": 1},
    "deit_tiny_distilled_patch16_224": {"img_size": 32, "embed_dim": 24, "depth": 1},
}


class Classifier(nn.Module):
    """Gives the argument one name, whatever the library calls it."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)


def _build(name: str, rng: random.Random, fault: str) -> Subject:
    classes, settings = rng.randint(2, 9), {**_CONVOLUTIONAL, **_OF_ONE_SIZE}[name]
    model: nn.Module
    if fault == "void pixel":
        backbone = timm.create_model(name, features_only=True, out_indices=(0, 1), **settings)
        model = Segmenter(backbone, backbone.feature_info.channels()[-1], classes)
    else:
        model = Classifier(timm.create_model(name, num_classes=classes, **settings))
    pixels = images.pixels(rng, settings.get("img_size"))
    return images.with_loss(model.train(rng.random() < 0.5), pixels, classes, fault)


ARCHITECTURES = (
    *(Architecture(x, ("label", "NaN", "void pixel"), partial(_build, x)) for x in _CONVOLUTIONAL),
    *(Architecture(x, ("label", "NaN"), partial(_build, x)) for x in _OF_ONE_SIZE),
)

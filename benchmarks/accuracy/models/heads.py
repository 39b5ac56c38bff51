"""The few lines that a user writes around a library's model."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Pool(nn.Module):
    """Averages a row's real positions, plainly or by attention. An empty row gives NaN."""

    def __init__(self, width: int, by_attention: bool) -> None:
        super().__init__()
        self.score = nn.Linear(width, 1) if by_attention else None

    def forward(self, states: Tensor, real: Tensor) -> Tensor:
        real = real.bool()[..., None]
        if self.score is None:
            return (states * real).sum(1) / real.sum(1)
        return (self.score(states).masked_fill(~real, -torch.inf).softmax(1) * states).sum(1)


class TextScorer(nn.Module):
    def __init__(self, encoder: nn.Module, width: int, by_attention: bool) -> None:
        super().__init__()
        self.encoder, self.pool, self.head = encoder, Pool(width, by_attention), nn.Linear(width, 1)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return self.head(self.pool(states, attention_mask)).squeeze(-1).sigmoid()


class ImageTagger(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        output = self.backbone(images)
        return getattr(output, "logits", output).sigmoid()


class Segmenter(nn.Module):
    def __init__(self, backbone: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.backbone, self.head = backbone, nn.Conv2d(width, classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        logits = self.head(self.backbone(images)[-1])
        return F.interpolate(logits, images.shape[-2:], mode="bilinear")

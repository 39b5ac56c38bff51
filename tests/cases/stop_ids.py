"""One request to a server names a stop token from another model's vocabulary.

The bad value is in no tensor: it is a Python int in a set, in the options of one request of many.
The sampler gathers those of all requests that must not stop yet, so its place in the index says
nothing of the request. Requests and hidden states must be cut together, and there happen to be as
many requests as the model is wide.
"""

from dataclasses import dataclass, field

import torch
from torch import nn

ERROR = "index 5645 is out of bounds"
CAUSE = "requests[19].stop_ids holds 5645, and the vocabulary has 4000 tokens"
BLAME = "hold"
SAYS = ["5645", "stop_ids"]
NEVER = [r"\.name"]
KEEPS = [19]


@dataclass
class Request:
    name: str
    temperature: float
    min_tokens: int
    produced: list[int]
    stop_ids: set[int] = field(default_factory=lambda: {2})


class Hold(nn.Module):
    def forward(self, logits: torch.Tensor, requests: list[Request]) -> torch.Tensor:
        early = [(row, r) for row, r in enumerate(requests) if len(r.produced) < r.min_tokens]
        pairs = [(row, token) for row, request in early for token in request.stop_ids]
        if pairs:
            logits = logits.index_put(tuple(torch.tensor(pairs).T), torch.tensor(-torch.inf))
        return logits


class Sampler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head, self.hold = nn.Linear(32, 4000), Hold()

    def forward(self, hidden: torch.Tensor, requests: list[Request]) -> torch.Tensor:
        heat = torch.tensor([request.temperature for request in requests])
        return (self.hold(self.head(hidden), requests) / heat[:, None]).argmax(-1)


def build() -> dict:
    torch.manual_seed(0)
    requests = [
        Request(f"req-{n}", 0.7, 16 * (n % 3 == 1), torch.randint(3, 4000, (n % 13,)).tolist())
        for n in range(32)
    ]
    requests[19].stop_ids = {2, 5645}
    return {"model": Sampler().eval(), "inputs": (torch.randn(32, 32), requests)}


def smallest() -> dict:
    bundle = build()
    hidden, requests = bundle["inputs"]
    requests[19].stop_ids = {5645}
    return {**bundle, "inputs": (hidden[19:20], [requests[19]])}


def fix(bundle: dict) -> None:
    for request in bundle["inputs"][1]:
        request.stop_ids = {token for token in request.stop_ids if token < 4000}

"""A diffusion step draws its timestep as 1000 * (1 - u^3), which rounds to 1000 for a tiny u.

The batch is innocent: about one row in 300 fails, whatever it holds. The generator's state is
saved, but noise of the batch's shape is drawn first, so every cut moves the later draws. The
smallest input needs another state. A report that points at a row of data sends the user astray.
"""

import torch
from torch import nn
from torch.nn import functional as F

ERROR = "index 1000 is out of bounds"
CAUSE = (
    "a random timestep rounds to 1000, and the schedule has 1000 entries; no input value matters"
)
BLAME = "schedule"
SAYS = ["(?i)random"]
NEVER = ["(?i)truncate", "batch's size"]


class Schedule(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("kept", (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0))

    def forward(self, latents, noise, steps):
        kept = self.kept[steps][:, None, None, None]
        return kept.sqrt() * latents + (1 - kept).sqrt() * noise


class Adapter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.schedule, self.top = Schedule(), 1000
        self.guide, self.net = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, latents: torch.Tensor, sketches: torch.Tensor) -> torch.Tensor:
        noise = torch.randn_like(latents)
        steps = ((1 - torch.rand(len(latents)) ** 3) * self.top).long()
        return F.mse_loss(
            self.net(self.schedule(latents, noise, steps) + self.guide(sketches)), noise
        )


def _unlucky(latents: torch.Tensor) -> torch.Tensor:
    for seed in range(10_000):
        source = torch.Generator().manual_seed(seed)
        state = source.get_state()
        torch.randn(latents.shape, generator=source)
        if (1 - torch.rand(len(latents), generator=source) ** 3 == 1).any():
            return state
    raise AssertionError("no seed fails")


def build() -> dict:
    torch.manual_seed(0)
    latents, sketches = torch.randn(16, 4, 32, 32), torch.rand(16, 1, 32, 32)
    return {"model": Adapter(), "inputs": (latents, sketches), "rng_state": _unlucky(latents)}


def smallest() -> dict:
    bundle = build()
    latents, sketches = (part[:1, :, :1, :1].clone() for part in bundle["inputs"])
    return {**bundle, "inputs": (latents, sketches), "rng_state": _unlucky(latents)}


def fix(bundle: dict) -> None:
    bundle["model"].top = 999

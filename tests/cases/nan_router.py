"""A serving batch is padded, and a padding row of NaN gets an expert that is not there.

The router picks experts as fused kernels do: the lowest lane whose score equals the maximum, with
a sentinel in the other lanes. NaN equals nothing, so the sentinel wins. The bad index is a constant
of the code, several operators away from the NaN, and it looks like an id that wants a larger table.
"""

import torch
from torch import nn

ERROR = "index out of range in self|out of bounds"
CAUSE = "hidden[60] is NaN padding, so the router's top-k returns its sentinel, 17, for 16 experts"
BLAME = "dispatch"
SAYS = ["NaN", r"\[60\b"]
KEEPS = [60]
EXPERTS = 16


class Router(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(64, EXPERTS, bias=False)

    def forward(self, hidden: torch.Tensor):
        scores, lanes, picks, weights = self.gate(hidden).softmax(-1), torch.arange(EXPERTS), [], []
        for _ in range(2):
            best = scores.amax(-1, keepdim=True)
            pick = torch.where(scores == best, lanes, EXPERTS + 1).amin(-1, keepdim=True)
            scores = scores.masked_fill(lanes == pick, -torch.inf)
            picks.append(pick), weights.append(best)
        return torch.cat(picks, -1), torch.cat(weights, -1)


class Dispatch(nn.Module):
    def forward(self, picks: torch.Tensor):
        flat = picks.flatten()
        counts = torch.zeros(EXPERTS + 2, dtype=torch.long).index_add_(
            0, flat + 1, torch.ones_like(flat)
        )
        return flat.argsort(stable=True), counts.cumsum(0)


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router, self.dispatch = Router(), Dispatch()
        self.experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(EXPERTS))

    def forward(self, hidden: torch.Tensor, real_tokens: int) -> torch.Tensor:
        picks, weights = self.router(hidden)
        order, bounds = self.dispatch(picks)
        out = torch.zeros_like(hidden)
        for number, expert in enumerate(self.experts):
            slots = order[bounds[number] : bounds[number + 1]]
            out = out.index_add(
                0, slots // 2, expert(hidden[slots // 2]) * weights.flatten()[slots, None]
            )
        return out[:real_tokens]


def build() -> dict:
    torch.manual_seed(0)
    hidden = torch.randn(64, 64)
    hidden[57:] *= 40
    hidden[60] = torch.nan
    return {"model": Mixture().eval(), "inputs": {"hidden": hidden, "real_tokens": 57}}


def smallest() -> dict:
    bundle = build()
    return {**bundle, "inputs": {"hidden": bundle["inputs"]["hidden"][60:61], "real_tokens": 0}}

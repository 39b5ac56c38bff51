"""A replay buffer holds one action from an environment with more actions than this one has.

Time comes first, and there is one more observation than there are actions. The discount is an
option, and the failure is in a method other than `forward`.
"""

from typing import NamedTuple

import torch
from torch import nn

ERROR = "index 6 is out of bounds"
CAUSE = "actions[23, 11] is 6, and there are 4 actions"
BLAME = ""
KEEPS = [23, 11]


class Rollout(NamedTuple):
    observations: torch.Tensor
    actions: torch.Tensor
    rewards: torch.Tensor
    discount: float


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.values = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))

    def loss(self, rollout):
        values = self.values(rollout.observations)
        taken = values[:-1].gather(2, rollout.actions[..., None])[..., 0]
        target = rollout.rewards + rollout.discount * values[1:].amax(2).detach()
        return (taken - target).square().mean()


def build():
    torch.manual_seed(0)
    actions = torch.randint(0, 4, (32, 16))
    actions[23, 11] = 6
    rollout = Rollout(torch.randn(33, 16, 16), actions, torch.randn(32, 16), 0.99)
    return {"model": Critic(), "method": "loss", "inputs": rollout, "backward": True}


def smallest():
    bundle = build()
    observations, actions, rewards, discount = bundle["inputs"]
    cell = slice(23, 24), slice(11, 12)
    small = Rollout(observations[23:25, 11:12], actions[cell], rewards[cell], discount)
    return {**bundle, "inputs": small}

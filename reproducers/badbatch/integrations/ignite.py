"""PyTorch-Ignite."""

from badbatch.integrations.offers import StepCounter

TRAINERS = [StepCounter("ignite", "Engine", "iteration", lambda x: x.state.iteration, first=1)]

"""Lightning, under both of its names."""

from collections.abc import Mapping
from typing import Any

from badbatch.integrations.offers import StepCounter

TRAINERS = [
    StepCounter(package, "Trainer", "global_step", lambda x: x.global_step, first=0)
    for package in ("lightning", "pytorch_lightning")
]


def saved_arguments(module: Any) -> Mapping[str, Any]:
    """Returns the arguments of `__init__` that `save_hyperparameters` has kept."""
    saved = getattr(module, "hparams", None)
    return saved if isinstance(saved, Mapping) else {}

"""Lightning, under both of its names."""

from collections.abc import Mapping
from typing import Any

from badbatch.integrations.offers import StepCounter

_PACKAGES = ("lightning", "pytorch_lightning")
_ONE_DEVICE = {"devices": 1, "num_nodes": 1, "strategy": "auto"}

AS_ONE_RANK = [
    (f"{module}:{name}.__init__", _ONE_DEVICE)
    for module, name in (
        ("lightning.pytorch.trainer.trainer", "Trainer"),
        ("pytorch_lightning.trainer.trainer", "Trainer"),
        ("lightning.fabric.fabric", "Fabric"),
    )
]
TRAINERS = [
    StepCounter(package, "Trainer", "global_step", lambda x: x.global_step, first=0)
    for package in _PACKAGES
]


def saved_arguments(module: Any) -> Mapping[str, Any]:
    """Returns the arguments of `__init__` that `save_hyperparameters` has kept."""
    saved = getattr(module, "hparams", None)
    return saved if isinstance(saved, Mapping) else {}

"""Lightning, under both of its names."""

import inspect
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


def redirected_method(module: Any) -> str | None:
    """Returns the method, such as `training_step`, that a call of the module will run instead.

    That is how Lightning gets it inside DDP or FSDP. The stand-in calls the module it was made for.
    """
    forward = vars(module).get("forward")
    if not (inspect.isfunction(forward) and forward.__name__ == "wrapped_forward"):
        return None
    if not forward.__module__.startswith(_PACKAGES):
        return None
    known = inspect.getclosurevars(forward).nonlocals
    return known.get("method_name") or known.get("name")  # of the `Trainer`, and of Fabric


def remove_redirection(module: Any) -> None:
    if redirected_method(module):
        del vars(module)["forward"]


def saved_arguments(module: Any) -> Mapping[str, Any]:
    """Returns the arguments of `__init__` that `save_hyperparameters` has kept."""
    saved = getattr(module, "hparams", None)
    return saved if isinstance(saved, Mapping) else {}

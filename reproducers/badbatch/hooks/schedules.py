"""Keeps a scheduler and a `GradScaler` from counting an update that was withheld."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from badbatch.processes.patching import around, wrapped


@dataclass
class Schedules:
    updates: int = 0  # so far, with those that were withheld
    is_holding: bool = False  # the latest was withheld
    # For each scheduler, the update after which it last stepped, and whether it does after each.
    _paces: "weakref.WeakKeyDictionary[Any, tuple[int, bool]]" = field(
        default_factory=weakref.WeakKeyDictionary
    )

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Patches the scheduler and scaler classes that are defined by now."""
        with contextlib.ExitStack() as patches:
            for kind in _defining("step", LRScheduler):
                patches.enter_context(wrapped(kind, "step", around(self._step)))
            for kind in _defining("update", torch.GradScaler):
                patches.enter_context(wrapped(kind, "update", around(self._update)))
            yield

    def _step(self, step: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
        """Holds a scheduler that steps after each update. One that steps each epoch goes on."""
        latest, follows_updates = self._paces.get(scheduler, (0, False))
        if latest != self.updates:
            follows_updates = latest == self.updates - 1
        self._paces[scheduler] = self.updates, follows_updates
        is_being_built = getattr(scheduler, "last_epoch", 0) < 0
        if is_being_built or not (self.is_holding and follows_updates):
            step(scheduler, *args, **kwargs)

    def _update(self, update: Callable[..., None], scaler: Any, new_scale: Any = None) -> None:
        is_held = self.is_holding and new_scale is None and scaler.is_enabled()
        update(scaler, scaler.get_scale() if is_held else new_scale)


def _defining(name: str, base: type) -> set[type]:
    derived: list[type] = base.__subclasses__()
    inner = (kind for each in derived for kind in _defining(name, each))
    return {*inner, *([base] if name in vars(base) else [])}

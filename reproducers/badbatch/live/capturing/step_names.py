"""Numbers the steps of a model: as its framework does, or else by counting its calls."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from badbatch.hooks.sites import stack
from badbatch.live.capturing.scopes import locals_of

# By the package and the name of a trainer's class: what it calls its count, how to read that, and
# what to add for a step that counts from 1.
_COUNTS: dict[tuple[str, str], tuple[str, Callable[[Any], int], int]] = {
    ("lightning", "Trainer"): ("global_step", lambda trainer: trainer.global_step, 1),
    ("pytorch_lightning", "Trainer"): ("global_step", lambda trainer: trainer.global_step, 1),
    ("transformers", "Trainer"): ("global_step", lambda trainer: trainer.state.global_step, 1),
    ("ignite", "Engine"): ("iteration", lambda engine: engine.state.iteration, 0),
}


@dataclass
class StepNames:
    """The counts of one model."""

    _calls: Counter[str] = field(default_factory=Counter)
    _trainer: Callable[[], Any] = lambda: None

    def next(self, model: nn.Module, is_function: bool) -> str:
        """Returns the name of the step that begins, such as "step 7" or "evaluation step 2"."""
        kind = "step" if model.training else "evaluation step"
        counter = "function" if is_function else kind
        self._calls[counter] += 1
        number = self._calls[counter]
        if not model.training:
            return f"{kind} {number}"
        if number == 1:
            self._trainer = _running_trainer() or self._trainer
        if not (count := _count_of(trainer := self._trainer())):
            return f"step {number}"
        name, read, offset = count
        return f"step {read(trainer) + offset} (at `{name}` {read(trainer)})"


def _running_trainer() -> Callable[[], Any] | None:
    methods = (frame for frame, _ in stack() if frame.f_code.co_varnames[:1] == ("self",))
    owners = (locals_of(frame).get("self") for frame in methods)
    return next((weakref.ref(owner) for owner in owners if _count_of(owner)), None)


def _count_of(trainer: Any) -> tuple[str, Callable[[Any], int], int] | None:
    classes = ((x.__module__.partition(".")[0], x.__name__) for x in type(trainer).__mro__)
    return next(filter(None, map(_COUNTS.get, classes)), None)

"""Numbers the steps of a model: as its framework does, or else by counting its calls."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from badbatch.hooks.sites import locals_of, stack
from badbatch.integrations.offers import StepCounter, offered


@dataclass
class StepNames:
    """The counts of one model."""

    _calls: Counter[str] = field(default_factory=Counter)
    _trainer: Callable[[], Any] = lambda: None

    def next(self, model: nn.Module, is_function: bool) -> str:
        """Returns the name of the step that begins, such as "step 7" or "evaluation step 2"."""
        kind = "step" if model.training else "evaluation step"
        counted = "function" if is_function else kind
        self._calls[counted] += 1
        number = self._calls[counted]
        if not model.training:
            return f"{kind} {number}"
        if number == 1:
            self._trainer = _running_trainer() or self._trainer
        if (trainer := self._trainer()) is None or not (counter := _counter_of(trainer)):
            return f"step {number}"
        count = counter.read(trainer)
        return f"step {count + 1 - counter.first} (at `{counter.name}` {count})"


def _running_trainer() -> Callable[[], Any] | None:
    methods = (frame for frame, _ in stack() if frame.f_code.co_varnames[:1] == ("self",))
    owners = (locals_of(frame).get("self") for frame in methods)
    return next((weakref.ref(owner) for owner in owners if _counter_of(owner)), None)


def _counter_of(trainer: Any) -> StepCounter | None:
    classes = {(x.__module__.partition(".")[0], x.__name__) for x in type(trainer).__mro__}
    return next((x for x in offered("TRAINERS") if (x.package, x.trainer) in classes), None)

"""Follows a training loop from the calls of its models to backward, and notes each such pass."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from types import FrameType
from typing import Any

import torch

from badbatch.hooks import internals, operators
from badbatch.hooks.sites import is_users, stack
from badbatch.integrations import sharding
from badbatch.live import monitor, pinned
from badbatch.live.capturing import suspects
from badbatch.live.capturing.blames import ModelCall
from badbatch.live.capturing.recorder import Recorder, is_plain_pass
from badbatch.live.policy import Policy, StepCall
from badbatch.live.scopes import Scope, library_scopes, users_scopes

MAX_LOSSES = 1000


class Phase(Enum):
    OTHER = auto()  # such as an evaluation
    FORWARD = auto()
    LOSS = auto()  # the script's own code, between a model in training and backward
    BACKWARD = auto()


@dataclass(frozen=True)
class BackwardPass:
    plain: ModelCall
    scopes: list[Callable[[], Scope]]  # the user's, and last that of a library's own loop
    sent_loss: torch.Tensor  # read only later, so that backward does not wait for the device
    sent: pinned.QueuePoint = field(default_factory=pinned.QueuePoint)

    @property
    def loss(self) -> float:
        self.sent.wait()
        return float(self.sent_loss)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss)


@dataclass
class Passes(Policy):
    recorder: Recorder
    phase: Phase = Phase.OTHER
    updates: int = 0
    latest: BackwardPass | None = None  # until the next step begins
    suspect: BackwardPass | None = None  # the first since an update whose loss was not finite
    losses: deque[tuple[str, float]] = field(default_factory=lambda: deque(maxlen=MAX_LOSSES))
    _callers: list[FrameType] = field(default_factory=list)  # of the latest call of a model

    def on_step(self, call: StepCall, run: Callable[[], Any]) -> Any:
        """Keeps the phase, and the callers: a `training_step` has returned before backward."""
        if not is_plain_pass():
            return run()
        with self.recorder.stepping_aside():
            self._settle()
        frames = stack() if torch.is_grad_enabled() else ()
        self._callers = [frame for frame, _ in frames if is_users(frame.f_code.co_filename)]
        after = Phase.LOSS if call.trains else self.phase
        self.phase = Phase.FORWARD if call.trains else Phase.OTHER
        try:
            output = run()
        finally:
            self.phase = Phase.OTHER
        self.phase = after
        return output

    def on_backward(self, roots: list[torch.Tensor], run: Callable[[], None]) -> None:
        if is_plain_pass() and not monitor.is_in_step():
            with self.recorder.stepping_aside():
                self._note(roots)
        self.phase = Phase.BACKWARD
        try:
            run()
        finally:
            self.phase = Phase.OTHER

    def on_update(self, optimizer: torch.optim.Optimizer) -> None:
        self.updates += 1

    def take(self) -> list[BackwardPass]:
        """Returns the passes that may have spoiled the gradients, and starts anew."""
        latest, suspect = self._settle(), self.suspect
        self.suspect = None
        return [*filter(None, [suspect, None if latest is suspect else latest])]

    def _note(self, roots: list[torch.Tensor]) -> None:
        self._settle()
        callers, self._callers = self._callers, []
        plain, loss = suspects.of_backward(self.recorder), scalar_loss(roots)
        if plain and loss is not None:
            scopes = users_scopes((frame, frame.f_lineno) for frame in callers)
            scopes += library_scopes(stack())
            with operators.hidden():
                sent = pinned.sent(loss)
            self.latest = BackwardPass(plain, [scope.for_later() for scope in scopes], sent)

    def _settle(self) -> BackwardPass | None:
        """Reads the loss of the latest pass, and lets go of its batch unless that is not finite."""
        latest, self.latest = self.latest, None
        if latest:
            self.losses.append((latest.plain.step.name, latest.loss))
            self.suspect = self.suspect or (None if latest.is_finite else latest)
        return latest


def scalar_loss(roots: list[torch.Tensor]) -> torch.Tensor | None:
    if len(roots) != 1:
        return None
    loss = sharding.local(roots[0]).detach()
    return loss if loss.numel() == 1 and internals.has_values(loss) else None

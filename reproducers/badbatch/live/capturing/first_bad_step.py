"""Saves the first step whose gradients are not finite, and that an optimizer uses.

Later failures follow from the weights that it corrupts. The gradients are checked just before each
update, since the weights are then still as they were, and since an update that a `GradScaler` or
the script skips does no harm.
"""

import gc
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from badbatch.bundle.record import Capture
from badbatch.contract.failure import Failure, Kind
from badbatch.hooks import internals
from badbatch.hooks.finite import all_finite
from badbatch.hooks.sites import is_ours, is_users, stack
from badbatch.live import monitor
from badbatch.live.capturing import choosing, loss_history, suspects
from badbatch.live.capturing.blames import Blame, ModelCall
from badbatch.live.capturing.findings import Finding, Told
from badbatch.live.capturing.recorder import Recorder, is_plain_pass
from badbatch.live.capturing.writing import Written, write
from badbatch.live.policy import Policy, StepCall
from badbatch.live.scopes import Scope, library_scopes, users_scopes
from badbatch.output.results.files import FIRST_BAD_STEP

MAX_LOSSES = 1000


@dataclass(frozen=True)
class _BackwardPass:
    plain: ModelCall
    scopes: list[Callable[[], Scope]]  # the user's, and last that of a library's own loop
    loss: torch.Tensor  # read only later, so that backward does not wait for the device

    def blame(self, recorder: Recorder) -> Blame | None:
        scopes = [scope() for scope in self.scopes]
        return choosing.for_non_finite(recorder, self.plain, scopes, all_finite([self.loss]))


@dataclass
class FirstBadStep(Policy):
    recorder: Recorder
    folder: Path
    on_written: Callable[[], None] = lambda: None
    step: str | None = None  # its name, once there is one
    written: Written | None = None
    weights: list[torch.Tensor] = field(default_factory=list)  # those that it spoiled
    updates: int = 0  # with finite gradients
    losses: deque[tuple[str, float]] = field(default_factory=lambda: deque(maxlen=MAX_LOSSES))
    _callers: list[FrameType] = field(default_factory=list)  # of the latest call of a model
    _has_optimizer: bool = False
    _latest: _BackwardPass | None = None
    _suspect: _BackwardPass | None = None  # the first whose loss was not finite

    def on_step(self, call: StepCall, run: Callable[[], Any]) -> Any:
        """Holds the calling frames, since a `training_step` has returned when backward starts."""
        if is_plain_pass():
            with self.recorder.stepping_aside():
                self._settle()
            frames = stack() if torch.is_grad_enabled() and not self.step else ()
            self._callers = [frame for frame, _ in frames if is_users(frame.f_code.co_filename)]
        return run()

    def on_backward(self, roots: list[torch.Tensor], run: Callable[[], None]) -> None:
        if self._is_watching():
            with self.recorder.stepping_aside():
                self._note_pass(roots)
        run()
        if self._latest and not self._has_optimizer and self._is_watching():
            with self.recorder.stepping_aside():
                self._check_for_own_update(self._latest)

    def _check_for_own_update(self, latest: _BackwardPass) -> None:
        """A script with no optimizer changes its weights by hand, at a moment that no hook sees."""
        weights: list[torch.Tensor] = [*latest.plain.step.state.model.parameters()]
        if all_finite(weight.grad for weight in weights if weight.is_leaf):
            return
        self._has_optimizer = any(
            issubclass(type(x), torch.optim.Optimizer) for x in gc.get_objects()
        )
        if not self._has_optimizer:
            self.weights = weights
            self._save([latest], "the script has them")

    def _note_pass(self, roots: list[torch.Tensor]) -> None:
        self._settle()
        callers, self._callers = self._callers, []
        plain = suspects.of_backward(self.recorder)
        if plain and len(roots) == 1 and roots[0].numel() == 1 and internals.has_values(roots[0]):
            scopes = users_scopes((frame, frame.f_lineno) for frame in callers)
            scopes += library_scopes(stack())
            kept = [scope.for_later() for scope in scopes]
            self._latest = _BackwardPass(plain, kept, roots[0].detach())

    def _settle(self) -> _BackwardPass | None:
        """Reads the loss of the latest pass, and lets go of its batch unless that is not finite."""
        latest, self._latest = self._latest, None
        if latest:
            self.losses.append((latest.plain.step.name, loss := latest.loss.item()))
            self._suspect = self._suspect or (None if math.isfinite(loss) else latest)
        return latest

    def on_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._has_optimizer = True
        # A fused optimizer is told of an overflow by the scaler, and then skips the update itself.
        if not self._is_watching() or getattr(optimizer, "found_inf", False):
            return
        with self.recorder.stepping_aside():
            latest = self._settle()
            passes, self._suspect = [each for each in (self._suspect, latest) if each], None
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            if all_finite(weight.grad for weight in weights):
                self.updates += 1
            elif passes:
                self.weights = weights
                self._save(passes, "the optimizer uses them")

    def _save(self, passes: list[_BackwardPass], fate: str) -> None:
        first = passes[0].plain.step
        cause = f"warning: the gradients are not finite, and {fate}"
        told = Told(Finding(first, Failure(Kind.NOT_FINITE), cause, "went_on"), self.folder)
        found = next(filter(None, (each.blame(self.recorder) for each in passes)), None)
        self.step = (found.step if found and found.step else first).name
        if found:
            note = "This is the first bad step: the first update whose gradients were not finite."
            how = FIRST_BAD_STEP, [note], Capture(loss_growth=loss_history.growth(self.losses))
            frames = [frame for frame, _ in stack() if not is_ours(frame.f_code.co_filename)]
            self.written = write(self.recorder, found, self.folder, frames, *how)
            told.name_bundle(self.written)
            self.on_written()

    def _is_watching(self) -> bool:
        return self.step is None and is_plain_pass() and not monitor.is_in_step()

"""Decides which of the recorded calls a failure belongs to."""

import traceback
from dataclasses import dataclass
from typing import Any

from badbatch.cuda import error_texts
from badbatch.hooks import internals, updates
from badbatch.live.capturing import host_copies
from badbatch.live.capturing.excerpt_step import ExcerptStep
from badbatch.live.capturing.outside_calls import OutsideCall
from badbatch.live.capturing.recorder import RecordedStep, Recorder


@dataclass(frozen=True)
class Blame:
    """The recorded call that a failure belongs to."""

    step: RecordedStep | None  # None if no model has run yet
    call: OutsideCall | None = None  # made on the step's output, or after it
    backward: bool = False
    late: bool = False  # the device reported it some time after the kernel ran
    excerpt: ExcerptStep | None = None  # the user's statements, in place of `call`
    check_finite: bool = False  # nothing raised, but its loss or its gradients were not finite
    loss_growth: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def batch(self) -> dict[str, Any]:
        """Returns the values that the step takes from outside."""
        if self.excerpt:
            return {"inputs": self.excerpt.inputs}
        targets = list(self.call.arguments.values())[1:2] if self.call else []
        return {"inputs": self.step and (self.step.args, self.step.kwargs), "targets": targets}


def for_error(recorder: Recorder, error: BaseException) -> Blame | None:
    """Returns the call that raised `error`, or None if the error has nothing to do with a step."""
    if recorder.steps and (error_texts.kills_context(error) or host_copies.device_is_dead()):
        return late_blame(recorder.steps[-1])
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if step := next(filter(None, map(recorder.step_in, frames)), None):
        return Blame(step)
    if any(frame.f_code is updates.BACKWARD_CODE for frame in frames):
        return for_backward(recorder)
    entry = error.__traceback__
    while entry:
        if (entry.tb_frame.f_code, entry.tb_lasti) == recorder.caller:
            return _for_call(recorder)
        entry = entry.tb_next
    if recorder.enclosing:
        return Blame(recorder.enclosing)
    return for_error(recorder, error.__cause__) if error.__cause__ else None


def comes_from_tensors(error: BaseException) -> bool:
    """Returns whether the error is of a kind that operators, metrics and distributions raise."""
    return isinstance(
        error, RuntimeError | IndexError | ValueError | AssertionError | ArithmeticError
    )


def for_running_operator(recorder: Recorder) -> Blame | None:
    if recorder.running:
        return Blame(recorder.running)
    if internals.running_node() is not None:
        return for_backward(recorder)
    return _for_call(recorder) if recorder.call else None


def late_blame(step: RecordedStep) -> Blame:
    return Blame(step, step.loss, backward=step.has_gradient, late=True)


def _for_call(recorder: Recorder) -> Blame:
    if recorder.enclosing and not (recorder.call and recorder.call.link):
        return Blame(recorder.enclosing)
    return Blame(recorder.steps[-1] if recorder.steps else None, recorder.call)


def for_backward(recorder: Recorder) -> Blame | None:
    step = next((step for step in reversed(recorder.steps) if step.has_gradient), None)
    loss = step.loss if step and step.loss and step.loss.link else None
    if recorder.enclosing and not loss:
        return Blame(recorder.enclosing)
    return Blame(step, loss, backward=True) if step else None

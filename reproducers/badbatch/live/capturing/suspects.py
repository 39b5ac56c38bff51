"""Finds the recorded call that was running when something went wrong."""

import traceback
from collections.abc import Iterator

from badbatch.cuda import error_texts
from badbatch.hooks import internals, updates
from badbatch.live import host_copies
from badbatch.live.capturing.blames import ModelCall, OperatorCall, Until
from badbatch.live.capturing.outside_calls import OutsideCall
from badbatch.live.capturing.recorder import RecordedStep, Recorder

Suspect = ModelCall | OperatorCall


def is_late(recorder: Recorder, error: BaseException | None) -> bool:
    """Returns whether the device reported the error some time after its kernel ran."""
    if not (error and recorder.steps):
        return False
    is_lasting = error_texts.kills_context(error) or host_copies.device_is_dead()
    return is_lasting or is_late(recorder, error.__cause__)


def of_late_error(recorder: Recorder) -> Iterator[Suspect]:
    """Yields each recent call, the earliest first."""
    host_copies.device_is_dead()  # which waits for the copies that can still come
    # A step that began after the device had failed has no batch on the host.
    for step in (each for each in recorder.steps if each.delivery.has_arrived):
        if step.loss and not step.loss.link:
            yield OperatorCall(step, step.loss)
        yield ModelCall(step, step.linked_loss, Until.BACKWARD if step.has_gradient else Until.LOSS)


def of_error(recorder: Recorder, error: BaseException) -> Suspect | None:
    """Returns the call that raised `error`, or None if the error has nothing to do with a step."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if step := next(filter(None, map(recorder.step_in, frames)), None):
        return ModelCall(step)
    if any(frame.f_code is updates.BACKWARD_CODE for frame in frames):
        return of_backward(recorder)
    if isinstance(call := recorder.current, OutsideCall) and call.has_raised(error):
        return _of_call(recorder, call)
    if recorder.enclosing:
        return ModelCall(recorder.enclosing)
    return of_error(recorder, error.__cause__) if error.__cause__ else None


def of_running_operator(recorder: Recorder) -> Suspect | None:
    if isinstance(current := recorder.current, RecordedStep):
        return ModelCall(current)
    if internals.running_node() is not None:
        return of_backward(recorder)
    return _of_call(recorder, current) if current else None


def of_backward(recorder: Recorder) -> ModelCall | None:
    step = next((step for step in reversed(recorder.steps) if step.has_gradient), None)
    if recorder.enclosing and not (step and step.linked_loss):
        return ModelCall(recorder.enclosing)
    return ModelCall(step, step.linked_loss, Until.BACKWARD) if step else None


def _of_call(recorder: Recorder, call: OutsideCall) -> Suspect:
    step = recorder.steps[-1] if recorder.steps else None
    if step and call.link:
        return ModelCall(step, call)
    return ModelCall(recorder.enclosing) if recorder.enclosing else OperatorCall(step, call)

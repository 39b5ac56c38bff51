"""Keeps a training step from waiting for the GPU at each call that has a rule.

The call runs on safe values, and its check is read later with all the others.

| The call is in | It is read | Until then |
|---|---|---|
| a model | before the model returns, which puts its buffers back if a check has failed | nothing leaves the model |
| the script's loss | before the update, or else the next step; with other ranks, before backward | a failed one makes the result and its gradient NaN |
| backward | before the update; with other ranks, at once | |
"""  # noqa: E501

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from badbatch.batch.nested import tensors_in
from badbatch.cuda import error_texts
from badbatch.guards.block import must_stop
from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.guards.watch import Breach
from badbatch.hooks import internals, operators
from badbatch.hooks.operators import Call
from badbatch.live import compiled_graphs, monitor
from badbatch.live.capturing import ranks
from badbatch.live.capturing.bad_step import BadStep
from badbatch.live.capturing.passes import Passes, Phase
from badbatch.live.capturing.recorder import RecordedStep, Recorder
from badbatch.live.capturing.unread_ranges import Check, UnreadRanges
from badbatch.live.policy import Policy, StepCall, is_loss


@dataclass
class Deferral(Policy):
    recorder: Recorder
    passes: Passes
    is_skipping: Callable[[], bool]  # then a failed check is for the skipper to read
    note: Callable[[Breach], None]  # of a violation that is about to be raised within its step
    stop: Callable[[BadStep], NoReturn]
    _ranges: UnreadRanges = field(default_factory=UnreadRanges)
    _step: RecordedStep | None = None  # the latest in training, if its state can be put back
    _thread: int = 0
    _can_poison: bool = False  # the running call of the script's own

    def wants(self, call: Call) -> bool:
        if self._step is None or self.passes.phase is Phase.OTHER or monitor.is_paused():
            return False
        # Backward on CUDA has threads of its own.
        is_ours = threading.get_ident() == self._thread or internals.running_node() is not None
        return is_ours and not compiled_graphs.is_running()

    def take(
        self, unread: BadArgument, describe: Callable[[], Violation], call: Call
    ) -> torch.Tensor | None:
        assert unread.tensor is not None and self._step
        if not unread.tensor.is_cuda:
            return None
        if self._ranges.is_safe(unread):
            return unread.tensor
        # What a device would let pass must run on its own values.
        if not (self._may_defer() and must_stop(violation := describe(), call)):
            return None
        return self._ranges.add(unread, violation, call, self._step)

    def on_step(self, call: StepCall, run: Callable[[], Any]) -> Any:
        if not self.is_skipping():
            self.settle()
        if not (call.trains and torch.cuda.is_initialized()):
            return run()
        step, self._step, self._thread = self.recorder.current, None, threading.get_ident()
        if isinstance(step, RecordedStep) and self.recorder.can_restore(step.state.model):
            self._step = step
        try:
            output = run()
        except Exception as error:  # which a safe value may have caused
            if not error_texts.kills_context(error):
                self._raise_within_step()
            raise
        if not self.is_skipping():
            self._raise_within_step()
        return output

    def on_operator(self, call: Call) -> Callable[[Any], None] | None:
        if self._step is None or self.passes.phase is not Phase.LOSS:
            return None
        first = call.args[0] if call.args else None
        is_of_graph = isinstance(first, torch.Tensor) and first.requires_grad
        is_new = not (internals.writes_in_place(call.operator) or "out" in call.kwargs)
        self._can_poison = is_new and (is_of_graph or is_loss(call))
        before = len(self._ranges.unsent)

        def end(result: Any) -> None:
            self._can_poison = False
            if not self.is_skipping() and (checks := self._ranges.unsent[before:]):
                _poison(result, checks)

        return end

    def on_backward(self, roots: list[torch.Tensor], run: Callable[[], None]) -> None:
        run()
        self._ranges.send()

    @property
    def has_unread(self) -> bool:
        return bool(self._ranges)

    def send(self) -> None:
        self._ranges.send()

    def read(self) -> BadStep | None:
        if not (failed := self._ranges.read()):
            return None
        breach, step = failed
        return BadStep(step, [*filter(None, [self.passes.latest])], breach)

    def settle(self) -> None:
        """Ends the job if a check of the loss or of backward has failed."""
        if bad := self.read():
            self.stop(bad)

    def _may_defer(self) -> bool:
        if self.passes.phase is Phase.FORWARD or self.is_skipping():
            return True
        if not self.passes.updates:  # weights that are changed by hand would not wait for us
            return False
        return not ranks.has_peers() if self.passes.phase is Phase.BACKWARD else self._can_poison

    def _raise_within_step(self) -> None:
        if failed := self._ranges.read():
            breach, step = failed
            step.state.restore()
            self.note(breach)
            raise breach.violation from None


def _poison(result: Any, checks: Sequence[Check]) -> None:
    with torch.no_grad(), operators.paused():
        has_failed = torch.stack([each.has_failed() for each in checks]).any()
        factor = torch.where(has_failed, torch.nan, 1.0)
        for tensor in (each for each in tensors_in(result) if each.is_floating_point()):
            tensor.data.mul_(factor)
            if tensor.requires_grad:
                tensor.register_hook(lambda gradient: (gradient * factor).to(gradient.dtype))

"""Runs a long recurrent layer as one call. A CPU makes a dozen operators of each of its steps."""

from dataclasses import dataclass
from typing import Any

from badbatch.batch.nested import tensors_in
from badbatch.guards.rules import recurrent
from badbatch.hooks.observer import unobserved
from badbatch.hooks.operators import Call
from badbatch.replay.trace import Trace

MAX_TRACED_STEPS = 2048
_RECURRENT = {f"aten.{each}" for each in recurrent.LAYERS}


def whole_if_long(call: Call, trace: Trace) -> Call:
    is_long = call.name in _RECURRENT and max(call.args[0].shape) > MAX_TRACED_STEPS
    return _UntracedCall(call.operator, call.args, call.kwargs, trace) if is_long else call


@dataclass(frozen=True)
class _UntracedCall(Call):
    trace: Trace

    def run(self) -> Any:
        with unobserved():
            result = super().run()
            self.trace.add_launch([*tensors_in(self.args)], [*tensors_in(result)])
        return result

"""What `run` does about a call that breaks a rule, where the device would survive that call."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from badbatch.batch.nested import map_tensors, tensors_in
from badbatch.guards.block import must_stop
from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.hooks.functions import FunctionCall
from badbatch.hooks.operators import Call
from badbatch.hooks.sites import stack
from badbatch.live.capturing import suspects
from badbatch.live.capturing.recorder import Recorder
from badbatch.live.capturing.writing import Contents, say, write
from badbatch.live.policy import Policy


@dataclass
class WarnOfViolations(Policy):
    """Warns once for each place, and saves the first step. The call ends as it would unguarded."""

    recorder: Recorder
    out: Path
    _warned: set[tuple[str, str, str | None]] = field(default_factory=set)

    def on_violation(self, violation: Violation, found: BadArgument, call: Call) -> bool:
        place = violation.kind, violation.op, violation.line
        if place in self._warned or must_stop(violation, call):
            return False
        # A user's function may have effects, so it is not run to see whether it would pass.
        goes_on = violation.kind.is_limit or isinstance(call, FunctionCall)
        if goes_on or any(x.is_cuda for x in tensors_in(call.args)) or _host_accepts(call):
            say(f"warning: {violation}\nThe script goes on, unless this device refuses the call.")
            if not self._warned and (blame := suspects.of_running_operator(self.recorder)):
                write(self.recorder, Contents(blame, [frame for frame, _ in stack()]), self.out)
            self._warned.add(place)
        return False


def _host_accepts(call: Call) -> bool:
    try:
        args, kwargs = map_tensors(lambda x: x.detach().clone(), (call.args, dict(call.kwargs)))
        if "generator" in kwargs:
            kwargs["generator"] = None  # the script's own must not advance
        with torch.random.fork_rng([]):
            call.operator(*args, **kwargs)
    except Exception:
        return False
    return True

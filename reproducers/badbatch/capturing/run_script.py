"""The process of `badbatch run`: the user's script as `__main__`, guarded and recorded."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from badbatch import busy_ranks
from badbatch.capturing import blame, ranks
from badbatch.capturing.recorder import Recorder
from badbatch.capturing.session import Session
from badbatch.capturing.writing import Written, say, write
from badbatch.guards.block import must_stop
from badbatch.guards.select import rules_for
from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.guards.watch import Watch
from badbatch.hooks import loaders
from badbatch.hooks.functions import FunctionCall
from badbatch.hooks.operators import Call
from badbatch.script import NoSuchModule, Script, print_traceback
from badbatch.sites import stack
from badbatch.trees import map_tensors, tensors_in


def main() -> None:
    """Takes OUT RECEIPT [-m] NAME [ARGS...]. RECEIPT learns of the bundle that is to be shrunk."""
    out, receipt, script = Path(sys.argv[1]), Path(sys.argv[2]), Script.from_words(sys.argv[3:])
    session = Session.of_run = Session(None, out)
    process, written = os.getpid(), None

    def write_running_step() -> None:
        blamed, frames = blame.Blame(session.recorder.running), [frame for frame, _ in stack()]
        if os.getpid() == process and (last := write(session.recorder, blamed, out, frames)):
            _write_receipt(receipt, last, out)

    session.recorder.on_abort = write_running_step
    try:
        with watching(session, out):
            script.execute()
    except NoSuchModule as error:
        say(str(error))
        sys.exit(2)
    except Exception as error:
        print_traceback(error)
        if not (written := session.write_failure(error, out)):
            say(_why_not_captured(session.recorder, error))
        sys.exit(1)
    except SystemExit as leaving:
        # A launcher such as Hydra prints the script's error, and exits while it handles that.
        if leaving.code and isinstance(leaving.__context__, Exception):
            written = session.write_failure(leaving.__context__, out)
        raise
    finally:
        if (written := written or session.first_bad.written) and os.getpid() == process:
            _write_receipt(receipt, written, out)


@contextlib.contextmanager
def watching(session: Session, out: Path) -> Iterator[None]:
    # Noting each operator's site would slow every step, and the replay finds it anyway.
    watch = Watch(
        rules_for(None, None), _ViolationHandler(session.recorder, out), places_backward=False
    )
    with watch.active(), session.active():
        yield


def _write_receipt(receipt: Path, written: Written, out: Path) -> None:
    if written.rank is not None:
        busy_ranks.announce(out, written.rank)
    # The script may have narrowed the visible GPUs, and so counts them in its own way.
    names = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
    visible = {name: os.environ[name] for name in names if name in os.environ}
    fields = {"bundle": str(written.path), "device": written.device, "rank": written.rank}
    receipt.write_text(json.dumps({**fields, "env": visible}))


def _why_not_captured(recorder: Recorder, error: Exception) -> str:
    if ranks.only_lost_its_peer(error):
        return f"rank {ranks.rank()} only lost its peer. See the rank that failed first."
    if loaders.raised(error):
        return (
            "nothing was captured, since the error came from loading the data. "
            "`badbatch scan` lists the samples that cannot be loaded."
        )
    if not recorder.steps:
        return (
            "nothing was captured, since no nn.Module had been called in this process. If the "
            "script trains in others, put `with badbatch.capture(model):` around their loop."
        )
    return (
        "nothing was captured, since no step of the model could be tied to this error. If a batch "
        "caused it, put the step in a function `(model, batch)` under `@badbatch.capture()`."
    )


@dataclass
class _ViolationHandler:
    """Stops only a call that would kill the device. All others end as they would unguarded."""

    recorder: Recorder
    out: Path
    process: int = field(default_factory=os.getpid)
    warned: set[tuple[str, str, str | None]] = field(default_factory=set)

    def __call__(self, violation: Violation, found: BadArgument, call: Call) -> bool:
        if must_stop(violation, call):
            raise violation
        place = violation.kind, violation.op, violation.line
        if place in self.warned or os.getpid() != self.process:
            return False
        is_limit = violation.kind.is_limit
        # A user's function may have effects, so it is not run to see whether it would pass.
        goes_on = is_limit or isinstance(call, FunctionCall)
        if goes_on or any(x.is_cuda for x in tensors_in(call.args)) or _host_accepts(call):
            say(f"warning: {violation}\nThe script goes on, unless this device refuses the call.")
            if not self.warned and (blamed := blame.for_running_operator(self.recorder)):
                write(self.recorder, blamed, self.out, [frame for frame, _ in stack()])
            self.warned.add(place)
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

"""The process of `badbatch run`: the user's script as `__main__`, guarded and recorded."""

import atexit
import contextlib
import functools
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from badbatch.batch.nested import map_tensors, tensors_in
from badbatch.guards.block import must_stop
from badbatch.guards.select import rules_for
from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.guards.watch import Watch
from badbatch.hooks import loaders
from badbatch.hooks.functions import FunctionCall
from badbatch.hooks.operators import Call
from badbatch.hooks.sites import stack
from badbatch.live.capturing import blame, host_copies, ranks
from badbatch.live.capturing.destination import destination
from badbatch.live.capturing.recorder import Recorder
from badbatch.live.capturing.session import Session
from badbatch.live.capturing.writing import Written, say, write
from badbatch.output.results import busy_ranks
from badbatch.output.results.receipt import Captured, Receipt
from badbatch.processes.script import NoSuchModule, Script, error_behind, print_traceback
from badbatch.processes.succession import Beginning


def main() -> None:
    """Takes OUT SUCCESSOR [-m] NAME [ARGS...].

    SUCCESSOR is a command, in JSON. After a failure it replaces this program, with a `Receipt`.
    """
    out, script = Path(sys.argv[1]), Script.from_words(sys.argv[3:])
    ending = _Ending(out, json.loads(sys.argv[2]))
    session = Session.of_run = Session(None, out)
    destination(out).stays_claimed = True
    status, written = 1, None

    def write_running_step() -> None:
        blamed, frames = blame.Blame(session.recorder.running), [frame for frame, _ in stack()]
        if ending.is_ours and (last := write(session.recorder, blamed, out, frames)):
            ending.arrange(-signal.SIGABRT, last, at_once=True)

    session.recorder.on_abort = write_running_step
    try:
        with watching(session, out):
            script.execute()
        status = 0
    except NoSuchModule as error:
        say(str(error))
        sys.exit(status := 2)
    except KeyboardInterrupt:
        status = -signal.SIGINT
        raise
    except Exception as error:
        print_traceback(error)
        if not (written := session.write_failure(error, out)):
            say(_why_not_captured(session.recorder, error))
        sys.exit(1)
    except SystemExit as leaving:
        status = (
            leaving.code % 256 if isinstance(leaving.code, int) else int(leaving.code is not None)
        )
        if cause := error_behind(leaving):
            written = session.write_failure(cause, out)
        raise
    finally:
        if ending.is_ours:
            ending.arrange(status, written or session.first_bad.written)


class _Ending:
    """Decides what follows the script in its process. Most often that is nothing."""

    def __init__(self, out: Path, successor: list[str]) -> None:
        self._out, self._successor = out, successor
        self._beginning, self._process = Beginning(), os.getpid()
        self._at_exit: Callable[[], None] = lambda: None
        atexit.register(lambda: self.is_ours and self._at_exit())  # after the script's own

    @property
    def is_ours(self) -> bool:
        """Whether this is the script's first process, and no fork of it."""
        return os.getpid() == self._process

    def arrange(self, status: int, written: Written | None, at_once: bool = False) -> None:
        claim, captured = destination(self._out).claim, None
        if written and claim:
            # The script may have narrowed the visible GPUs, and so counts them in its own way.
            names = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
            visible = {name: os.environ[name] for name in names if name in os.environ}
            captured = Captured(written.path, written.device, claim, visible)
            if claim.rank is not None:
                busy_ranks.announce(self._out, claim.rank)
        elif claim:
            claim.release()
        if not (captured or (status > 0 and ranks.rank() is not None)):
            return
        command = [*self._successor, Receipt(status, captured).as_argument()]
        kept = [captured.claim.lock.descriptor] if captured else []
        if at_once:
            self._beginning.succeed_now(command, kept)
        elif host_copies.device_is_dead():  # freeing its tensors may abort the process
            self._at_exit = functools.partial(self._beginning.succeed_now, command, kept)
        else:
            self._beginning.succeed_at_exit(command, kept)


@contextlib.contextmanager
def watching(session: Session, out: Path) -> Iterator[None]:
    # Noting each operator's site would slow every step, and the replay finds it anyway.
    watch = Watch(
        rules_for(None, None), _ViolationHandler(session.recorder, out), places_backward=False
    )
    with watch.active(), session.active():
        yield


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

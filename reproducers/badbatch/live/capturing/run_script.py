"""The process of `badbatch run`: the user's script as `__main__`, guarded and recorded."""

import atexit
import functools
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from badbatch.hooks import loaders
from badbatch.hooks.sites import stack
from badbatch.live import host_copies
from badbatch.live.capturing import ranks, suspects
from badbatch.live.capturing.aborts import RescueFromAborts
from badbatch.live.capturing.destination import destination
from badbatch.live.capturing.recorder import Recorder
from badbatch.live.capturing.session import Session
from badbatch.live.capturing.writing import Written, say, write
from badbatch.live.monitor import Mode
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
    session = Session.of_run = Session(None, out, Mode.GUARD)
    destination(out).stays_claimed = True
    status, written = 1, None

    def write_running_step() -> None:
        blame, frames = suspects.of_running_operator(session.recorder), [x for x, _ in stack()]
        if blame and ending.is_ours and (last := write(session.recorder, blame, out, frames)):
            ending.arrange(-signal.SIGABRT, last, at_once=True)

    session.policies.append(RescueFromAborts(write_running_step))
    try:
        with session.monitor.active():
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

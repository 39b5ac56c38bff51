"""The process of `badbatch run`: the user's script as `__main__`, guarded and recorded."""

import json
import os
import signal
import sys
import time
from pathlib import Path

from badbatch.hooks import loaders
from badbatch.live.capturing import attached, ranks
from badbatch.live.capturing.ending import Ending, status_of
from badbatch.live.capturing.recorder import Recorder
from badbatch.live.capturing.writing import say
from badbatch.output.results.files import FAILURES
from badbatch.output.results.receipt import Job
from badbatch.processes import bootstrap
from badbatch.processes.script import NoSuchModule, Script, error_behind, print_traceback


def main() -> None:
    """Takes JOB [-m] NAME [ARGS...], with a `Job` in JSON."""
    job, script = Job(*json.loads(sys.argv[1])), Script.from_words(sys.argv[2:])
    out, ending = Path(job.out), Ending(job, shares_summary=False)
    os.environ |= bootstrap.settings(os.environ, attached.__name__, *job)
    session, status, started = ending.follower.first, 1, time.time()
    try:
        with ending.follower.active():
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
        if not (session.write_failure(error, out) or _is_of_another(error, started, out)):
            say(_why_not_captured(session.recorder, error))
        sys.exit(1)
    except SystemExit as leaving:
        status = status_of(leaving)
        if cause := error_behind(leaving):
            session.write_failure(cause, out)
        raise
    finally:
        if ending.is_ours:
            ending.arrange(status)


def _is_of_another(error: Exception, start: float, out: Path) -> bool:
    """Returns whether it only passes on the failure of a child or a thread, which is on record."""
    if ranks.only_lost_its_peer(error):
        return False
    return (out / FAILURES).exists() and (out / FAILURES).stat().st_mtime >= start


def _why_not_captured(recorder: Recorder, error: Exception) -> str:
    if ranks.only_lost_its_peer(error):
        return f"rank {ranks.rank()} only lost its peer. See the rank that failed first."
    if loaders.raised(error):
        return (
            "nothing was captured, since the error came from loading the data. "
            "`badbatch scan` lists the samples that cannot be loaded."
        )
    if not recorder.steps:
        return "nothing was captured, since no nn.Module had been called."
    return (
        "nothing was captured, since no step of the model could be tied to this error. If a batch "
        "caused it, put the step in a function `(model, batch)` under `@badbatch.capture()`."
    )

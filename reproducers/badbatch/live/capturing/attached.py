"""Watches a process that `badbatch run` has not started itself: a rank, a child or a server."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from badbatch.live import host_copies
from badbatch.live.capturing.ending import Ending
from badbatch.output.results.receipt import Job
from badbatch.processes.script import print_traceback


def attach(*fields: Any) -> None:
    """`processes.bootstrap` calls this with those of a `Job`, once torch has been imported."""
    ending = Ending(job := Job(*fields), shares_summary=True)
    (hooks := contextlib.ExitStack()).enter_context(ending.follower.active())
    theirs = sys.excepthook
    sys.excepthook = lambda _, error, __: print_traceback(error, theirs)

    def at_exit() -> None:
        with contextlib.suppress(Exception):  # where another thread has imported torch
            hooks.close()
        # Python keeps the error that has ended a program, and then exits with 1.
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if not isinstance(error, Exception):
            ending.diagnose_beside()
            return
        ending.follower.first.write_failure(error, Path(job.out))
        ending.arrange(1, at_once=host_copies.device_is_dead())

    ending.at_exit = at_exit

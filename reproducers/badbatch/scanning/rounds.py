"""Scans with a user's script, and starts it again whenever a sample has ended it."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from badbatch.scanning import trackers
from badbatch.scanning.ledger import DIED, Ledger
from badbatch.scanning.ledger_file import LedgerFile
from badbatch.script import Script

POLL_SECONDS = 0.2
MAX_ROUNDS_AHEAD = 20  # for a script that ends by itself after a few batches
_LAUNCHERS = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


def scan_script(
    script: Script,
    wanted: frozenset[int] | None,
    log: Path,
    show: Callable[[Ledger], None],
    seconds: float | None = None,
) -> tuple[Ledger, bool]:
    """Returns what was found, and whether Ctrl-C or the time limit stopped the scan.

    The script's own output goes to `log`.
    """
    ledger = Ledger(wanted, may_fill=wanted is None)
    deadline = None if seconds is None else time.monotonic() + seconds
    settings: dict[str, str] = {}
    while True:
        before, left = ledger.progress(), sum(each.left for each in ledger.unfinished())
        ledger, was_stopped = _round(script, ledger, settings, log, show, deadline)
        if was_stopped:
            return ledger, True
        if not (ledger.sources or settings) and _needs_a_launcher(ledger):
            settings = _world_of_one()
        elif not ledger.may_fill and (ledger.error or ledger.unopened) and not _has_found(ledger):
            ledger.may_fill = True  # the script may have tripped over an empty loader
        elif ledger.progress() == before or not _is_worth_another(ledger, left):
            return ledger, False


def _has_found(ledger: Ledger) -> bool:
    return ledger.was_cut_short or any(each.findings for each in ledger.sources.values())


def _is_worth_another(ledger: Ledger, left_before: int) -> bool:
    unfinished = ledger.unfinished()
    if any(map(ledger.is_hopeless, unfinished)):
        return False
    if ledger.wanted is not None and not unfinished:
        return False
    if ledger.was_cut_short or any(each.suspects for each in unfinished):
        return True
    counted = [each for each in unfinished if each.is_counted]  # a stream may never end
    left = sum(each.left for each in counted)
    done = left_before - left if left_before else sum(each.checked for each in counted)
    return 0 < left <= done * MAX_ROUNDS_AHEAD


def _round(
    script: Script,
    ledger: Ledger,
    settings: dict[str, str],
    log: Path,
    show: Callable[[Ledger], None],
    deadline: float | None,
) -> tuple[Ledger, bool]:
    ledger.was_cut_short, ledger.error = False, DIED  # until it says otherwise
    # Each round starts without the files of the last, or the script might resume from them.
    with tempfile.TemporaryDirectory(prefix="badbatch-", ignore_cleanup_errors=True) as folder:
        file, was_stopped = LedgerFile(Path(folder)), False
        file.write(ledger)
        with contextlib.suppress(KeyboardInterrupt):
            was_stopped = True
            with _started(script, Path(folder), settings, log) as process:
                while not _has_ended(process):
                    show(file.read())
                    if deadline and time.monotonic() > deadline:
                        break
                else:
                    was_stopped = False
        return file.read(), was_stopped


@contextlib.contextmanager
def _started(
    script: Script, scratch: Path, settings: dict[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs the script in a session of its own, so that Ctrl-C cannot make it save its state."""
    environment = {name: x for name, x in os.environ.items() if not name.startswith(_LAUNCHERS)}
    environment |= trackers.environment(scratch) | settings
    environment |= {"BADBATCH_SCAN": "1", "TMPDIR": str(scratch), "PYTHONDONTWRITEBYTECODE": "1"}
    environment.setdefault("PYTHONHASHSEED", "0")  # a set of file names must keep its order
    with log.open("wb") as output:
        process = subprocess.Popen(
            script.command("badbatch.scanning.script_round", scratch),
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with its loaders' workers
        process.wait()


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    try:
        process.wait(POLL_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return True


def _needs_a_launcher(ledger: Ledger) -> bool:
    return any(name in (ledger.error or "") for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def _world_of_one() -> dict[str, str]:
    """Returns what torchrun would set for a single rank, which then gets all the data."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    return address | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}

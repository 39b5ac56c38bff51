"""Copies a local folder of results to the URL of `-o`, each file as soon as it is written.

The courier is a process of its own. So the user's job gains no thread, connection or import, and
a finding gets out even if the job is then killed.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import psutil

from badbatch.contract.errors import BadInput, printable, require_posix
from badbatch.contract.urls import blaming, shown
from badbatch.output.results.files import SCAN_PROGRESS
from badbatch.output.results.remote_folder import RemoteFolder
from badbatch.processes.child import python_command

POLL_SECONDS = 0.2
GROWING_SECONDS = 5.0  # between two copies of a file that keeps changing, if nobody waits for it
PATIENCE_SECONDS = 60.0  # with an outage
_STATE, _HURRY = ".courier.json", ".courier-hurry"

Stamps = dict[str, list[int]]  # the size and the time of each file, by its name in the folder


@dataclass(frozen=True)
class _State:
    url: str
    process: int = 0
    sent: Stamps = field(default_factory=dict)
    error: str | None = None  # of an outage that has outlasted our patience


def start(url: str, kind: str, replaces: Collection[str] = ()) -> tuple[Path, RemoteFolder]:
    """Returns a new local folder, which is copied to `url` for as long as this process lives."""
    require_posix("`-o URL`")
    started = time.time()
    with blaming(url, "written to"):
        remote = RemoteFolder(url, kind, started, replaces)
        remote.check()
    folder = Path(tempfile.mkdtemp(prefix="badbatch-out-"))
    _save(folder, _State(url))
    how = json.dumps([kind, started, [*replaces]])
    # It forks and its parent ends, so the job has no child that it did not start.
    command = python_command(__name__, folder, os.getpid(), how)
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.run(command, start_new_session=True, check=True, **quiet)  # type: ignore[call-overload]
    return folder, remote


def wait(folder: Path, says_where: bool = True) -> bool:
    """Returns True once all is copied, or at once if the folder has no courier."""
    if not (state := _load(folder)):
        return True
    with contextlib.suppress(KeyboardInterrupt, OSError):
        while state and state.sent != _stamps(folder) and not state.error:
            if not _is_alive(state.process):
                state = replace(state, error="The process that copies them was ended.")
                break
            (folder / _HURRY).touch()
            time.sleep(POLL_SECONDS / 4)
            state = _load(folder)
    if not state:
        return True
    if state.sent != _stamps(folder):
        _say(f"the results are only in {folder}. {state.error or 'The copying was stopped.'}")
        return False
    if says_where and state.sent:
        _say(f"the results are now in {shown(state.url)}. {folder} holds a copy.")
    return True


def main() -> None:
    """Takes the folder, the id of the process to outlive, and the arguments of `RemoteFolder`."""
    folder, job = Path(sys.argv[1]), psutil.Process(int(sys.argv[2]))
    state = _load(folder)
    assert state
    if child := os.fork():
        _save(folder, replace(state, process=child))
        return
    # A scheduler signals all of a job's processes, and what the job then writes matters most.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while (state := _load(folder)) and not state.process:
        time.sleep(POLL_SECONDS / 4)
    if state and not _copy(folder, state, RemoteFolder(state.url, *json.loads(sys.argv[3])), job):
        shutil.rmtree(folder, ignore_errors=True)


def _copy(folder: Path, state: _State, remote: RemoteFolder, job: psutil.Process) -> Stamps:
    """Works until the job has ended and all is copied, or it cannot be. Returns the last files."""
    last_copy = last_success = 0.0
    while True:
        is_over, stamps, now = not _is_alive(job), _stamps(folder), time.monotonic()
        changed = sorted(
            (x for x in stamps if stamps[x] != state.sent.get(x)), key=stamps.__getitem__
        )
        is_due = is_over or stamps.keys() != state.sent.keys() or (folder / _HURRY).exists()
        if stamps == state.sent:
            last_success = now
        elif is_due or now > last_copy + GROWING_SECONDS:
            (folder / _HURRY).unlink(missing_ok=True)
            try:
                with blaming(state.url, "written to"):
                    remote.update(
                        {x: folder / x for x in stamps}, changed, state.sent.keys() - stamps
                    )
                state, last_success = _State(remote.url, state.process, stamps), time.monotonic()
            except BadInput as error:
                if time.monotonic() > (last_success := last_success or now) + PATIENCE_SECONDS:
                    state = replace(state, error=error.message)
            _save(folder, state)
            last_copy = time.monotonic()
        if is_over and (stamps == state.sent or state.error):
            return stamps
        time.sleep(POLL_SECONDS)


def _stamps(folder: Path) -> Stamps:
    """Returns the size and the time of each file to copy.

    Hidden files are locks and drafts, apart from a scan's progress.
    """
    stamps = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [each for each in folders if not each.startswith((".", "__pycache__"))]
        for file in (Path(parent, x) for x in names if x[0] != "." or Path(x).match(SCAN_PROGRESS)):
            with contextlib.suppress(FileNotFoundError):
                status = file.stat()
                stamps[file.relative_to(folder).as_posix()] = [status.st_size, status.st_mtime_ns]
    return stamps


def _is_alive(process: int | psutil.Process) -> bool:
    try:
        found = psutil.Process(process) if isinstance(process, int) else process
        return found.is_running() and found.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _load(folder: Path) -> _State | None:
    try:
        return _State(**json.loads((folder / _STATE).read_bytes()))
    except OSError:
        return None


def _save(folder: Path, state: _State) -> None:
    (draft := folder / f"{_STATE}.partial").write_text(json.dumps(asdict(state)))
    draft.replace(folder / _STATE)


def _say(text: str) -> None:
    print(printable(f"badbatch: {text}"), file=sys.stderr, flush=True)

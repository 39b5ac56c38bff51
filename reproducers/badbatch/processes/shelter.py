"""Runs the user's code a second time, where it can change nothing: for a scan, or for a replay.

The barrier refuses what it must not do. The rest of this keeps it from needing to.
"""

import contextlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from badbatch.integrations import trackers
from badbatch.processes import barrier
from badbatch.processes.child import Process, Start, Streams, running
from badbatch.processes.download_caches import download_caches
from badbatch.processes.guest import SCRATCH_VARIABLE, WRITABLE_FILE

MAX_LINKED = 10_000  # entries of the user's temporary folder
_COMPILER_CACHES = (
    *("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR"),
    *("CUDA_CACHE_PATH", "NUMBA_CACHE_DIR"),
)


@contextlib.contextmanager
def sheltered(
    command: Sequence[str],
    scratch: Path,
    environment: Mapping[str, str],
    *,
    writable: Sequence[Path] = (),
    is_protected: bool = True,
    gates_network: bool = True,
) -> Iterator[Start]:
    """Yields the way to start the command in a session of its own. End it within the block.

    Its Python calls `guest.settle_in` first.
    """
    scratch = scratch.resolve()
    with contextlib.ExitStack() as stack:
        writable = [*(x.resolve() for x in writable), *stack.enter_context(download_caches())]
        (scratch / WRITABLE_FILE).write_text(json.dumps([*map(str, writable)]))
        options = {"env": {**environment, **_settings(scratch)}, "start_new_session": True}

        def confined(streams: Streams) -> Process:
            given = options | streams._asdict()
            return stack.enter_context(
                barrier.started(command, scratch, writable, gates_network, **given)
            )

        yield confined if is_protected else running(command, **options)


def for_replay(
    command: Sequence[str],
    scratch: Path,
    environment: Mapping[str, str],
    writable: Sequence[Path] = (),
    *,
    gates_network: bool = False,
) -> contextlib.AbstractContextManager[Start]:
    """Shelters a process that runs only a bundle's step, as far as this host allows.

    By default it keeps the network, since a model's code may download its weights at any time.
    """
    if os.name != "posix":
        return contextlib.nullcontext(running(command, env=environment))
    how = {"is_protected": barrier.why_unavailable() is None, "gates_network": gates_network}
    return sheltered(command, scratch, environment, writable=writable, **how)


def _settings(scratch: Path) -> dict[str, str]:
    return {
        SCRATCH_VARIABLE: str(scratch),
        "TMPDIR": str(_temporary_folder(scratch)),
        "PYTHONDONTWRITEBYTECODE": "1",
        **{name: str(scratch / name.lower()) for name in _COMPILER_CACHES},
        **trackers.environment(scratch),
    }


def _temporary_folder(scratch: Path) -> Path:
    """Makes one that shows what the user's holds, since a cluster's job stages its data there."""
    folder, users = scratch / "tmp", Path(tempfile.gettempdir()).resolve()
    folder.mkdir()
    for entry in itertools.islice(users.iterdir() if "TMPDIR" in os.environ else (), MAX_LINKED):
        (folder / entry.name).symlink_to(entry)
    return folder

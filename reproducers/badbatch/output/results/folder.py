"""Chooses the folder for a run's results, and moves those of earlier runs out of its way."""

import contextlib
import itertools
import os
import shutil
import sys
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from badbatch.contract.errors import BadInput, printable
from badbatch.output.results import locks
from badbatch.output.results.files import (
    CAPTURE_FILES,
    FAILURES,
    RESULT_FILES,
    is_ours,
    of_rank,
    ranks_in,
    skipped_folder,
)

EARLIER = "earlier"
_LOCK = ".badbatch-{}.lock"
_STAGING = ".badbatch-partial"
_CONFTEST = '''\
"""Keeps pytest from collecting the tests of earlier runs, unless one is named."""

collect_ignore_glob = ["*"]
'''
# The ranks of one job have these in common, and two jobs that run at once do not.
_JOB_SETTINGS = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")
_STARTED = time.time()


@dataclass(frozen=True)
class ResultFolder:
    """A folder in which no other run writes, until it is released."""

    folder: Path
    lock: locks.Lock
    rank: str | None = None

    def __enter__(self) -> "ResultFolder":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        self.lock.release()

    def path(self, name: str) -> Path:
        return self.folder / of_rank(name, self.rank)

    def retire(self, names: Collection[str]) -> Path | None:
        """Moves our own files of these names to `earlier/TIME`, and returns that folder."""
        ranks = [None, *ranks_in(self.folder)]
        found = {self.folder / of_rank(name, rank): rank for rank in ranks for name in names}
        for inner in self.folder.glob(skipped_folder("?" * 8)) if FAILURES in names else ():
            found |= {
                inner / of_rank(x, rank): None for rank in (None, *ranks_in(inner)) for x in names
            }
        files: dict[Path, float] = {}  # each with the time at which it was written
        for file, rank in found.items():
            with contextlib.suppress(FileNotFoundError):  # another rank was quicker
                if is_ours(file) and not self._is_of_peer(rank, written := file.stat().st_mtime):
                    files[file] = written
        if not files:
            return None
        with writing_to(self.folder / EARLIER):
            target = _new_folder(self.folder / EARLIER, max(files.values()))
            with (
                contextlib.suppress(FileExistsError),
                (target.parent / "conftest.py").open("x") as f,
            ):
                f.write(_CONFTEST)
            for file in files:
                moved = target / file.relative_to(self.folder)
                moved.parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileNotFoundError):  # another rank was quicker
                    file.rename(moved)
        emptied = {self.folder / x for file in files for x in file.relative_to(self.folder).parents}
        for folder in sorted({target, *emptied} - {self.folder}, reverse=True):
            with contextlib.suppress(OSError):  # only an empty one goes
                folder.rmdir()
        return target

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """Yields a folder in which a search's files are written, until all are whole."""
        folder = self.path(_STAGING)
        shutil.rmtree(folder, ignore_errors=True)  # of a run that was killed
        with writing_to(folder):
            pass
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, staged: Path, bundle: Path | None) -> Path:
        """Moves a search's files into place, and returns their folder.

        A captured bundle and its regression test stay if they are what was searched.
        """
        is_its_own = bundle is not None and bundle.parent.resolve() == self.folder.resolve()
        self.retire(RESULT_FILES if is_its_own else (*RESULT_FILES, *CAPTURE_FILES))
        with writing_to(staged.parent):
            for file in filter(Path.exists, (staged / name for name in RESULT_FILES)):
                file.rename(staged.parent / file.name)
        return staged.parent

    def _is_of_peer(self, rank: str | None, written: float) -> bool:
        """Returns whether a file of that rank and time is from another rank of this very job."""
        return self.rank is not None and rank not in (None, self.rank) and written >= _STARTED


def claim(
    out: Path, names: Collection[str], kind: str = "run", rank: str | None = None
) -> ResultFolder:
    """Claims `out` for files of these names, or else a new folder inside it, and says so.

    Claims of different `kind` write different names, and so share a folder. So do a job's ranks.
    """
    with writing_to(out):
        if (own := _try_claim(out, kind, rank)) is None:
            why = f"{out} is in use by another run"
        elif (foreign := _foreign_file(own, names)) is None:
            return own
        else:
            own.release()
            why = f"badbatch did not write {foreign}"
        while (own := _try_claim(_new_folder(out, time.time()), kind, rank)) is None:
            pass
    print(printable(f"badbatch: {why}, so the results go to {own.folder}"), file=sys.stderr)
    return own


def retire_if_free(out: Path) -> Path | None:
    """Moves the results of the last crash aside, so that they cannot pass for a new run's."""
    with contextlib.suppress(OSError, BadInput):  # a folder that we cannot write has none of ours
        if out.is_dir() and (own := _try_claim(out, "run", None)):
            with own:
                return own.retire((*RESULT_FILES, *CAPTURE_FILES, FAILURES))
    return None


@contextlib.contextmanager
def writing_to(out: Path) -> Iterator[None]:
    """Makes the folder, and blames it for any `OSError` of the block."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        message = f"The results cannot be written to {out.absolute()}: {error.strerror}."
        raise BadInput("bad_output", message, "Choose another folder with `-o`.") from error


def name_of_time(when: float) -> str:
    return time.strftime("%Y-%m-%dT%H-%M-%S", time.localtime(when))


def _try_claim(folder: Path, kind: str, rank: str | None) -> ResultFolder | None:
    job = " ".join(["job", *(os.environ.get(name, "") for name in _JOB_SETTINGS)])
    name, holder = (kind, "alone") if rank is None else (f"{kind}-rank{rank}", job)
    if (lock := locks.take(folder / _LOCK.format(name), holder)) is None:
        return None
    others = (each for each in folder.glob(_LOCK.format(f"{kind}*")) if each != lock.file)
    if any(locks.holder_of(each) not in (None, rank and job) for each in others):
        lock.release()
        return None
    return ResultFolder(folder, lock, rank)


def _foreign_file(own: ResultFolder, names: Collection[str]) -> Path | None:
    return next((x for x in map(own.path, names) if os.path.lexists(x) and not is_ours(x)), None)


def _new_folder(parent: Path, when: float) -> Path:
    name = name_of_time(when)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            folder = parent / (name if number == 1 else f"{name}-{number}")
            folder.mkdir()
            break
    return folder

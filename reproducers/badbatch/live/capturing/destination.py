"""Finds the place for each bundle that this process writes, so that none replaces another."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from badbatch.live.capturing import ranks
from badbatch.output.results.files import CAPTURE_FILES, RESULT_FILES
from badbatch.output.results.folder import ResultFolder, claim

# A loop that goes on after each failure must not fill the job's disk. Past these limits, each of
# its bundles replaces the one before. The first is always kept.
MAX_KEPT, MAX_KEPT_BYTES = 20, 1 << 30

_NAMES = (*RESULT_FILES, *CAPTURE_FILES)


@dataclass
class Destination:
    folder: Path
    stays_claimed: bool = False  # from the first failure on, for a diagnosis that is to follow
    claim: ResultFolder | None = None
    on_move: dict[Path, Callable[[Path | None], None]] = field(default_factory=dict)
    """For a bundle, what to tell of its new place when a later one takes its name."""
    _written: dict[Path, int] = field(default_factory=dict)  # with the time of each
    _counts: Counter[str] = field(default_factory=Counter)
    _turn: threading.RLock = field(default_factory=threading.RLock)  # of the threads that write

    def claimed_folder(self) -> Path:
        """Returns the folder that the next bundle will go to."""
        with self._claimed() as own:
            return own.folder

    def take_claim(self) -> ResultFolder | None:
        own, self.claim = self.claim, None
        return own

    def forget_parent(self) -> None:
        """In a fork, lets go of what the parent holds."""
        self.claim, self._turn = None, threading.RLock()

    @contextlib.contextmanager
    def placing(self, name: str) -> Iterator[Path]:
        """Yields the path to write to, once earlier results are out of the way."""
        with self._claimed() as own:
            path = own.path(name)
            others = [each for each in _NAMES if not self._has_written(own.path(each))]
            has_report = any(own.path(each).exists() for each in RESULT_FILES)
            is_kept = name not in others and (has_report or self._has_room(name, path))
            earlier = own.retire([*others, name] if is_kept else others)
            if tell := self.on_move.pop(path, None):
                tell(earlier / path.name if earlier and is_kept else None)
            yield path
            self._written[path] = path.stat().st_mtime_ns
            self._counts[name] += 1

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[ResultFolder]:
        with self._turn:
            own = self.claim or claim(self.folder, _NAMES, rank=ranks.rank())
            self.folder, self.claim = own.folder, own if self.stays_claimed else None
            with contextlib.nullcontext() if self.stays_claimed else own:
                yield own

    def _has_written(self, path: Path) -> bool:
        return path.exists() and self._written.get(path) == path.stat().st_mtime_ns

    def _has_room(self, name: str, path: Path) -> bool:
        count = self._counts[name]
        return count == 1 or (count < MAX_KEPT and count * path.stat().st_size < MAX_KEPT_BYTES)


def destination(out: Path) -> Destination:
    """Returns the one destination that `run` and every `capture` share for this folder."""
    return _at(out.absolute())


_at = functools.cache(Destination)

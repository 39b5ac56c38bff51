"""Keeps each rank's ledger in the result folder, for `--resume` and for the first rank to merge."""

import contextlib
import hashlib
import os
import pickle
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from badbatch.live.scanning import ledger as ledgers
from badbatch.live.scanning import limits
from badbatch.live.scanning.ledger import Ledger

LEAST_SECONDS = 2.0  # between two saves
TIME_SHARE = 0.01
_OURS = (ledgers, limits)
_PLAIN = {("collections", "Counter"), ("array", "array"), ("array", "_array_reconstructor")}


@dataclass(frozen=True)
class Saved:
    ledger: Ledger
    is_final: bool
    was_stopped: bool
    time: float


@dataclass
class ProgressFile:
    folder: Path
    scan: str  # describes the command and its options; another scan's file is ignored
    rank: int
    _due: float = 0.0

    @property
    def path(self) -> Path:
        return self.folder / f".scan-progress-{self.rank}"

    def save_if_due(self, ledger: Ledger) -> None:
        if (start := time.monotonic()) >= self._due:
            self.save(ledger)
            self._due = start + max(LEAST_SECONDS, (time.monotonic() - start) / TIME_SHARE)

    def save(self, ledger: Ledger, is_final: bool = False, was_stopped: bool = False) -> None:
        with contextlib.suppress(OSError):  # the scan itself needs no disk until it ends
            draft = self.path.with_name(f"{self.path.name}.partial")
            draft.write_bytes(self._stamp() + pickle.dumps((ledger, is_final, was_stopped), 5))
            draft.replace(self.path)

    def load(self) -> Saved | None:
        with (
            contextlib.suppress(OSError, pickle.UnpicklingError, EOFError),
            self.path.open("rb") as f,
        ):
            if f.read(len(stamp := self._stamp())) == stamp:
                ledger, is_final, was_stopped = _OnlyLedgers(f).load()
                return Saved(ledger, is_final, was_stopped, os.fstat(f.fileno()).st_mtime)
        return None

    def _stamp(self) -> bytes:
        """Returns a digest of the scan and the ledger's source, as a pickle needs its classes."""
        code = b"".join(Path(str(module.__file__)).read_bytes() for module in _OURS)
        return hashlib.sha256(code + self.scan.encode(errors="replace")).digest()


class _OnlyLedgers(pickle.Unpickler):
    """Loads only a ledger's classes, since others may write to a shared folder."""

    def find_class(self, module: str, name: str) -> Any:
        found = (getattr(each, name, None) for each in _OURS if each.__name__ == module)
        if (module, name) in _PLAIN or any(
            getattr(x, "__module__", "") == module for x in found if isinstance(x, type)
        ):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(name)

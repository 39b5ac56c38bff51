"""Divides a scan among the ranks of a launcher, and merges what they have found.

Each rank runs the script as a world of one, on its own GPU, so none ever waits for a collective.
They meet only in the result folder.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from pathlib import Path

from badbatch.cuda import gpus
from badbatch.live.scanning.ledger import Ledger
from badbatch.live.scanning.locating import Located
from badbatch.live.scanning.merging import merged
from badbatch.live.scanning.rounds import Rounds
from badbatch.live.scanning.saved_progress import ProgressFile, Saved
from badbatch.output.results.files import SCAN_LOG, of_rank

POLL_SECONDS = 0.1
SILENT_SECONDS = 60.0  # after which a rank counts as gone
_VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Ranks:
    own: Mapping[int, int] = field(default_factory=lambda: {0: 0})  # each with its local rank
    count: int = 1

    @classmethod
    def of(cls, ours: Mapping[str, str], added: Mapping[str, str]) -> "Ranks":
        """`ours` is this process's environment, and `added` what the command's launcher sets."""
        seen = {**ours, **added}
        with contextlib.suppress(KeyError, ValueError):
            if "LOCAL_WORLD_SIZE" in added:
                first = int(seen["RANK"]) - int(seen["LOCAL_RANK"])
                local = range(int(seen["LOCAL_WORLD_SIZE"]))
                return cls({first + each: each for each in local}, int(seen["WORLD_SIZE"]))
            if "RANK" in ours:
                return cls(
                    {int(ours["RANK"]): int(ours.get("LOCAL_RANK", 0))}, int(ours["WORLD_SIZE"])
                )
            own = {int(ours["SLURM_PROCID"]): int(ours["SLURM_LOCALID"])}
            return cls(own, int(ours["SLURM_STEP_NUM_TASKS"]))
        return cls()


@dataclass
class Team:
    located: Located
    ranks: Ranks
    folder: Path
    scan: str  # as `ProgressFile` takes it
    is_protected: bool
    was_stopped: bool = False
    _latest: dict[int, Ledger] = field(default_factory=dict)
    _stop: threading.Event = field(default_factory=threading.Event)
    _began: float = field(default_factory=time.time)

    def resumed(self) -> dict[int, Ledger]:
        saved = {rank: self._file(rank).load() for rank in self.ranks.own}
        return {rank: each.ledger for rank, each in saved.items() if each}

    def run(
        self, ledgers: Mapping[int, Ledger], show: Callable[[Sequence[Ledger]], None]
    ) -> Ledger:
        """Returns what all ranks have found. Ctrl-C ends it with what they have so far."""
        self._latest, visible = dict(ledgers), _visible_gpus() if self.ranks.count > 1 else []
        with ThreadPoolExecutor(len(ledgers)) as pool:
            jobs = [pool.submit(self._scan, rank, visible) for rank in sorted(ledgers)]
            self._wait_for(jobs, show)
        own, others = [job.result() for job in jobs], self._of_others()
        self.was_stopped |= any(each and each.was_stopped for each in others.values())
        whole = merged([*own, *(each.ledger for each in others.values() if each)])
        done = {*self.ranks.own, *(rank for rank, x in others.items() if x and x.is_final)}
        if missing := sorted(set(range(self.ranks.count)) - done):
            whole.gaps[
                f"Rank {', '.join(map(str, missing))} of {self.ranks.count} did not finish its "
                f"share in {self.folder}. All ranks must scan into one folder that they share."
            ] = None
        return whole

    def forget_progress(self) -> None:
        for rank in range(self.ranks.count):
            self._file(rank).path.unlink(missing_ok=True)

    def is_merged_elsewhere(self) -> bool:
        """Returns whether the first rank is another process's, and lives to merge this share."""
        while 0 not in self.ranks.own and not self.was_stopped:
            saved = self._file(0).load()
            is_taken = not self._file(min(self.ranks.own)).path.exists()
            if is_taken or (saved and saved.time > self._began - SILENT_SECONDS):
                return True
            if time.time() > self._began + SILENT_SECONDS:
                break
            time.sleep(5 * POLL_SECONDS)
        return False

    def _wait_for(
        self, jobs: list[Future[Ledger]], show: Callable[[Sequence[Ledger]], None]
    ) -> None:
        try:
            while wait(jobs, POLL_SECONDS).not_done:
                with contextlib.suppress(RuntimeError):  # a ledger has grown as it was counted
                    show([*self._latest.values()])
        except KeyboardInterrupt:
            self.was_stopped = True
        finally:
            self._stop.set()

    def _scan(self, rank: int, visible: Sequence[str]) -> Ledger:
        file, located = self._file(rank), self.located
        if visible:
            own = {_VISIBLE: visible[self.ranks.own[rank] % len(visible)]}
            located = replace(located, settings=located.settings | own)

        def meanwhile() -> None:
            file.save_if_due(self._latest[rank])  # which also shows that this rank lives
            if self._stop.is_set():
                raise KeyboardInterrupt

        log = self.folder / of_rank(SCAN_LOG, str(rank) if rank else None)
        rounds = Rounds(
            located, log, lambda now: self._latest.update({rank: now}), self.is_protected, meanwhile
        )
        ledger = rounds.scan(self._latest[rank])
        file.save(ledger, is_final=True, was_stopped=rounds.was_stopped)
        return ledger

    def _of_others(self) -> dict[int, Saved | None]:
        """On the first rank, returns the others' progress, once each has ended or fallen silent."""
        others = [x for x in range(self.ranks.count) if x not in self.ranks.own]
        found = dict.fromkeys(others if 0 in self.ranks.own else ())
        with contextlib.suppress(KeyboardInterrupt):
            for rank in found:
                while True:
                    saved = self._file(rank).load()
                    is_of_this_job = saved and saved.time > self._began - SILENT_SECONDS
                    found[rank] = saved if is_of_this_job else None
                    heard = max(self._began, saved.time if saved else 0)
                    is_over = self.was_stopped or time.time() > heard + SILENT_SECONDS
                    if is_over or (is_of_this_job and saved and saved.is_final):
                        break
                    time.sleep(5 * POLL_SECONDS)
        return found

    def _file(self, rank: int) -> ProgressFile:
        return ProgressFile(self.folder, self.scan, rank)


def _visible_gpus() -> list[str]:
    if _VISIBLE in os.environ:
        return [*filter(None, os.environ[_VISIBLE].split(","))]
    build = gpus.torch_build()
    return [str(each.index) for each in gpus.find_gpus().gpus] if build.cuda or build.rocm else []

"""Puts each `BadStep` on record: its finding at once, and then its bundle."""

import contextlib
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType

import torch

from badbatch.bundle.record import Capture
from badbatch.hooks import internals
from badbatch.hooks.sites import callers
from badbatch.live.capturing import loss_history, ranks
from badbatch.live.capturing.bad_step import BadStep
from badbatch.live.capturing.findings import Action, Finding, Told, tell_with_samples
from badbatch.live.capturing.passes import Passes
from badbatch.live.capturing.recorder import Recorder
from badbatch.live.capturing.weights_copy import fits_the_host
from badbatch.live.capturing.writing import Contents, Written, loading_again, prepared, say, write
from badbatch.live.samples.culprits import of_non_finite
from badbatch.output.results.files import BUNDLE, FIRST_BAD_STEP, skipped_folder

MAX_SAVED = 8  # skipped steps, each of another fingerprint
SEARCH_SECONDS = 60.0  # for the origins of values, beyond the first of each fingerprint
_FIRST = "This is the first bad step: the first update whose gradients were not finite."


@dataclass
class Logbook:
    recorder: Recorder
    passes: Passes
    folder: Path
    on_written: Callable[[], None] = lambda: None  # called for a job that goes on
    _known: set[str] = field(default_factory=set)  # fingerprints
    _saving: list[Future[Written | None]] = field(default_factory=list)
    _searched: float = 0.0
    _began: float = field(default_factory=time.time)

    def add(self, bad: BadStep, action: Action) -> Written | None:
        """Returns the bundle, except for a skipped step, which is saved while the job goes on."""
        finding = bad.finding(action)
        is_new = finding.fingerprint not in self._known
        self._known.add(finding.fingerprint)
        frames = callers()
        told = self._tell(bad, finding, frames, is_new)
        folder = self.folder / skipped_folder(finding.fingerprint)
        if action == "skipped" and not (is_new and self._is_first_to(folder)):
            return None
        if bad.may_be_the_hardwares(self.recorder):
            told.add_note(_of_the_hardware())
        if not (blame := bad.blame(self.recorder)):
            say(_why_no_bundle())
            return None
        growth = None if bad.breach else loss_history.growth(self.passes.losses)
        culprit = told.culprits[0] if bad.breach and told.culprits else None
        notes = [_FIRST] if action == "went_on" else []
        contents = Contents(blame, frames, notes, Capture(loss_growth=growth, culprit=culprit))
        written = None
        if action == "skipped":
            self._save_beside(bad, contents, folder, told)
        else:
            name = FIRST_BAD_STEP if action == "went_on" else BUNDLE
            told.name_bundle(written := write(self.recorder, contents, self.folder, name))
        if action != "raised":
            self.on_written()
        return written

    def skipped(self) -> list[Written]:
        """Returns the bundles of the skipped steps, once they are saved."""
        return [written for each in self._saving if (written := each.result())]

    def _tell(self, bad: BadStep, finding: Finding, frames: list[FrameType], is_new: bool) -> Told:
        batches, start = self.recorder.batches, time.monotonic()
        if bad.breach:
            seeks = is_new or self._searched < SEARCH_SECONDS
            told = tell_with_samples(finding, bad.breach, batches, frames, self.folder, seeks)
            self._searched += time.monotonic() - start
            return told
        with loading_again():
            for backward in bad.passes[:1]:
                found = of_non_finite(backward.plain.batch, bad.bad_rows, batches, frames)
                finding = replace(finding, culprits=found[0], candidates=found[1])
        return Told(finding, self.folder)

    def _is_first_to(self, folder: Path) -> bool:
        """Makes the folder unless another rank has, and returns whether to save the step there."""
        if len(self._saving) >= MAX_SAVED:
            return False
        with contextlib.suppress(OSError):
            if folder.stat().st_mtime >= self._began:
                return False
        with contextlib.suppress(OSError):  # saving will say what is wrong
            folder.mkdir(parents=True, exist_ok=True)
        return True

    def _save_beside(self, bad: BadStep, contents: Contents, folder: Path, told: Told) -> None:
        def finish(rest: Callable[[], Written | None] | None) -> Written | None:
            told.name_bundle(written := rest and rest())
            return written

        size = sum(each.numel() * each.element_size() for each in bad.step.state.model.parameters())
        if fits_the_host(size):
            rest = prepared(self.recorder, contents, folder)
        else:
            written = write(self.recorder, contents, folder)
            rest = lambda: written  # noqa: E731
        thread = ThreadPoolExecutor(1)
        self._saving.append(thread.submit(finish, rest))
        thread.shutdown(wait=False)


def _why_no_bundle() -> str:
    others = " Another rank's batch may be the cause." if ranks.has_peers() else ""
    return (
        f"no bundle was written, since no replay of the step fails in the same way.{others} If a "
        "batch caused it, put the step in a function `(model, batch)` under `@badbatch.capture()`."
    )


def _of_the_hardware() -> str:
    gpus = (f"cuda:{x} ({torch.cuda.get_device_name(x)})" for x in internals.gpus_in_use())
    return (
        "a replay of the same step passes, so the fault may be the hardware's: host "
        f"{socket.gethostname()}, {', '.join(gpus) or 'on the CPU'}. It may also come from state "
        "outside the model, such as the random numbers of Python or NumPy."
    )

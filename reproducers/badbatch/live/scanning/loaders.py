"""Takes over the script's loaders for one round of a scan."""

import contextlib
import math
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from badbatch.hooks import feeding
from badbatch.hooks.feeding import Loader
from badbatch.hooks.sites import line_in, stack
from badbatch.integrations import datasets
from badbatch.live import monitor
from badbatch.live.scanning import plans, sampling
from badbatch.live.scanning.feed import Feed
from badbatch.live.scanning.held import HeldData, kind_of
from badbatch.live.scanning.ledger import DatasetKey, DatasetKind, End, LoaderLoop, RoundOver
from badbatch.live.scanning.pace import PATIENT_SECONDS, Pace
from badbatch.live.scanning.scanner import Scanner

MIN_LENGTH = 8  # a framework may take a share of an epoch, or accumulate over several batches
QUICK_LENGTH = 32  # real steps; the batches that need none come between them


class Loaders:
    def __init__(self, scanner: Scanner) -> None:
        self._scanner, self._ledger = scanner, scanner.ledger
        self._pace, self._held = Pace(self._ledger), HeldData(self._ledger)
        self._keys: dict[object, tuple[DatasetKey, Any]] = {}  # the data set keeps its id in use
        self._alike = Counter[DatasetKind]()
        self._lengths: dict[DatasetKey, int] = {}  # as told to a framework
        self._epochs = weakref.WeakKeyDictionary[Feed, float]()  # under way, with their lengths
        self._began = time.monotonic()
        scanner.on_first_step = self._on_first_step

    def active(self) -> contextlib.AbstractContextManager[None]:
        return feeding.replacing_batches(self._on_made, self._batches, self._length)

    def _key(self, dataset: Any) -> DatasetKey:
        """Names a data set so that the next round, which makes it anew, finds it again."""
        identity = datasets.fingerprint(dataset) or id(dataset)
        if identity not in self._keys:
            kind = kind_of(dataset)
            self._keys[identity] = (*kind, self._alike[kind]), dataset
            self._alike[kind] += 1
        return self._keys[identity][0]

    def _on_made(self, loader: Loader) -> None:
        if not monitor.is_paused():
            self._key(loader.dataset)
            self._held.note_made(loader)

    def _on_first_step(self, loop: LoaderLoop) -> None:
        self._held.look_around(next(x for key, x in self._keys.values() if key == loop.dataset))

    def _length(self, loader: Loader, real: int) -> int:
        """Returns how many batches there are to check. It is never more than the real length."""
        key, ledger = self._key(loader.dataset), self._ledger
        if key not in self._lengths:
            known = [each for each in ledger.relevant() if each.dataset == key]
            if ledger.spare_seconds >= PATIENT_SECONDS or ledger.awaited():
                needed = real
            elif ledger.is_quick:
                needed = QUICK_LENGTH
            elif known and all(each.is_counted for each in known):
                needed = max(map(plans.length, known))
            else:
                needed = real if ledger.wanted is None else plans.DRAWS * (len(ledger.wanted) + 1)
            self._lengths[key] = max(needed, MIN_LENGTH)
        ledger.round.was_shortened |= self._lengths[key] < real
        return min(real, self._lengths[key])

    def _batches(self, loader: Loader) -> Iterator[Any]:
        if monitor.is_paused():  # a data set that is itself made of loaders
            return feeding.own_batches(loader)
        key, loops = self._key(loader.dataset), self._ledger.loops
        self._held.note_opened(loader)
        # Two loops over one data set may do different things with it, such as compute no loss.
        line = line_in(stack())
        place = line, torch.is_grad_enabled(), key
        loop = loops.get(place) or sampling.new_loop(key, loader)
        try:
            feed, length = Feed(self._scanner, loop, loader), sampling.own_length(loader, loop)
        except (TypeError, IndexError):
            self._ledger.gaps[f"The loader at {line} does not draw by position."] = None
            return feeding.own_batches(loader)
        loops[place] = loop
        return self._values(feed, loop, length)

    def _values(self, feed: Feed, loop: LoaderLoop, length: float) -> Iterator[Any]:
        ledger, told = self._ledger, self._lengths.get(loop.dataset)
        most = min(length, told or math.inf)
        least = most if told and not loop.attempt.handed else 1

        def real_length() -> float:
            is_known = loop.is_stream and loop.is_counted and math.isinf(length)
            return -(-len(loop.states) // loop.batch_size) if is_known else length

        def wants_more() -> bool:
            if feed.handed < least or math.isinf(real_length()):  # a script counts on no end
                return True
            return feed.handed < real_length() and self._pace.has_spare_time()

        is_within_an_epoch = any(0 < x.handed < full for x, full in self._epochs.items())
        if is_within_an_epoch and loop.reached_after is None:
            loop.reached_after = time.monotonic() - self._began
        self._epochs[feed] = length
        ledger.round.passes += 1
        self._end_if_idle()
        began, cleared = time.monotonic(), 0
        for batch in feed.batches(most, wants_more):
            if self._scanner.control_batch_failed:
                ledger.round.end = End.BY_A_BATCH
                raise RoundOver
            is_useful = bool(batch.plan.subjects) or (least > 1 and feed.handed <= least)
            is_useful, cleared = is_useful or feed.cleared > cleared, feed.cleared
            self._pace.note(time.monotonic(), is_useful)  # it may be the only one that is taken
            yield batch.value
            self._pace.note(began, is_useful)
            if math.isinf(real_length()):
                self._end_if_idle()
            began = time.monotonic()
        del self._epochs[feed]
        if feed.cleared > cleared:
            self._pace.note(began, is_useful=True)
        ledger.round.was_shortened |= feed.handed < real_length()

    def _end_if_idle(self) -> None:
        if self._pace.is_over():
            self._held.look_around()
            if self._pace.is_over():  # unless that has shown more to wait for
                self._ledger.round.end = End.IDLE
                raise RoundOver

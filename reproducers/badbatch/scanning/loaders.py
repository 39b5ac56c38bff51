"""Takes over the script's loaders for one round of a scan."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Sized
from typing import Any

import torch

from badbatch.capturing.scopes import attributes_of
from badbatch.hooks import feeding
from badbatch.hooks.feeding import Loader
from badbatch.scanning import plans
from badbatch.scanning.feed import Feed, new_source
from badbatch.scanning.ledger import DatasetKey, Source, State
from badbatch.scanning.scanner import Scanner
from badbatch.sites import line_of, stack

# How long a script may go on with nothing to check, since a later part may read another loader.
IDLE_SECONDS = 5.0
IDLE_SECONDS_WITH_WORK_AHEAD = 60.0
MIN_LENGTH = 8  # a framework may take a share of an epoch, or accumulate over several batches


class RoundOver(BaseException):
    """Ends the script, which has nothing more to show. `except Exception` lets it through."""


class Loaders:
    def __init__(self, scanner: Scanner) -> None:
        self._scanner, self._ledger = scanner, scanner.ledger
        self._keys: dict[object, tuple[DatasetKey, Any]] = {}  # the data set keeps its id in use
        self._alike = Counter[tuple[str, int | None]]()
        self._lengths: dict[DatasetKey, int] = {}  # as told to a framework
        self._opened: set[Source] = set()
        self._useful_at = time.monotonic()
        self._handed: set[tuple[Source, int]] = set()  # only with `--samples`

    @property
    def has_begun(self) -> bool:
        return bool(self._opened)

    def clear_skipped(self) -> None:
        """Clears the wanted samples that a script was handed, and got by without running."""
        for source, position in self._handed:
            if source.states[position] == State.PENDING:
                source.clear(position)

    def active(self) -> contextlib.AbstractContextManager[None]:
        return feeding.replacing_batches(self._on_made, self._batches, self._length)

    def _key(self, dataset: Any) -> DatasetKey:
        """Names a data set so that the next round, which makes it anew, finds it again."""
        # A `Trainer` makes its Hugging Face data set anew for each evaluation.
        identity = attributes_of(dataset).get("_fingerprint") or id(dataset)
        if identity not in self._keys:
            size = None
            with contextlib.suppress(TypeError):  # a wrapper of a stream that has no length
                size = len(dataset) if isinstance(dataset, Sized) else None
            kind = type(dataset).__name__, size
            self._keys[identity] = (*kind, self._alike[kind]), dataset
            self._alike[kind] += 1
        return self._keys[identity][0]

    def _on_made(self, loader: Loader) -> None:
        if not self._ledger.of_dataset(key := self._key(loader.dataset)):
            self._ledger.unopened.add(key)

    def _length(self, loader: Loader, real: int) -> int:
        key, wanted = self._key(loader.dataset), self._ledger.wanted
        if key not in self._lengths:
            known = [each for each in self._ledger.relevant() if each.dataset == key]
            if isinstance(loader.dataset, torch.utils.data.IterableDataset):
                needed = real + sum(each.left for each in known)
            elif known:
                needed = max(plans.length(each, wanted is not None) for each in known)
            else:
                needed = real + loader.drop_last if wanted is None else len(wanted)
            self._lengths[key] = max(needed, min(real, MIN_LENGTH))
        return self._lengths[key]

    def _batches(self, loader: Loader) -> Iterator[Any]:
        if self._scanner.is_loading:  # a data set that is itself made of loaders
            return feeding.own_batches(loader)
        key, sources = self._key(loader.dataset), self._ledger.sources
        self._ledger.unopened.discard(key)
        # Two loops over one data set may do different things with it, such as compute no loss.
        line = line_of((frame.f_code.co_filename, number) for frame, number in stack())
        loop = line, torch.is_grad_enabled(), key
        source = sources.get(loop) or new_source(key, loader)
        try:
            feed = Feed(self._scanner, source, loader)
        except (TypeError, IndexError):
            self._ledger.has_gaps = True
            self._ledger.note(f"The loader at {line} was left out: it does not draw by position.")
            return feeding.own_batches(loader)
        sources[loop], is_first = source, source not in self._opened
        self._opened.add(source)
        return self._values(feed, source, self._lengths.get(key, 1) if is_first else 1)

    def _values(self, feed: Feed, source: Source, at_least: int) -> Iterator[Any]:
        self._end_if_idle()
        for batch in feed.batches(at_least):
            if self._scanner.is_spoiled:
                self._ledger.was_cut_short = True
                raise RoundOver
            yield batch.value
            if batch.plan.subjects or at_least > 1:
                self._useful_at = time.monotonic()
            if self._ledger.wanted is not None:
                self._handed.update((source, position) for position in batch.plan.subjects)

    def _end_if_idle(self) -> None:
        if not self._opened or (idle := time.monotonic() - self._useful_at) < IDLE_SECONDS:
            return
        if not any(each.is_used for each in self._opened):  # the script is still setting up
            return
        has_work = self._ledger.unopened or self._ledger.unfinished()
        if not has_work or idle > IDLE_SECONDS_WITH_WORK_AHEAD:
            raise RoundOver

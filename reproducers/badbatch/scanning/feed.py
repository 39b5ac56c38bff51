"""Loads the batches of a scan from a loader's data set, and hands them to the script."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from badbatch.capturing.identifiers import Identifier, in_base
from badbatch.hooks import feeding
from badbatch.hooks.feeding import Loader
from badbatch.scanning import plans
from badbatch.scanning.handed import Handed, Pass
from badbatch.scanning.ledger import DatasetKey, Fault, Finding, Source
from badbatch.scanning.plans import Plan
from badbatch.scanning.scanner import Scanner
from badbatch.scanning.stream import Stream
from badbatch.sites import stack

Load = tuple[Plan, Callable[[], Any]]  # a batch, and the function that returns its value


class Feed:
    """One pass over a loader."""

    def __init__(self, scanner: Scanner, source: Source, loader: Loader) -> None:
        self._scanner, self._ledger = scanner, scanner.ledger
        self._source, self._loader = source, loader
        self._pass = Pass(source, self._finding, loader.collate_fn is default_collate)
        self._held: dict[int, Any] = {}  # a stream's samples, until they are cleared or convicted
        if not (source.is_stream or source.is_counted):
            plans.count(source, loader, self._ledger.wanted)

    def batches(self, at_least: int) -> Iterator[Handed]:
        """Yields what is left to check, and then fillers up to `at_least` batches."""
        loads = self._of_stream(at_least) if self._source.is_stream else self._by_index(at_least)
        while True:
            with self._loading():
                if (load := next(loads, None)) is None:
                    return
                batch = Handed(self._pass, load[0], None)
                try:
                    batch.value = load[1]()
                except Exception as error:
                    self._scanner.fail_to_load(batch, error)
                    continue
            self._scanner.hand_out(batch)
            yield batch
            self._source.is_looped = True
            self._scanner.come_back(self._pass)

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        before, self._scanner.is_loading = self._scanner.is_loading, True
        try:
            yield
        finally:
            self._scanner.is_loading = before

    def _by_index(self, at_least: int) -> Iterator[Load]:
        source, one_by_one = self._source, self._ledger.wanted is not None
        tried, count = dict(source.suspects), 0
        planned: Iterable[Plan] = itertools.chain(
            plans.probes(source, dict(tried), not one_by_one),
            plans.first_looks(source, self._loader, one_by_one),
        )
        while True:
            for load in self._loads(planned):
                count += 1
                yield load
            # A probe that failed again is the same suspicion at another step, and is no news.
            new = {
                x: why
                for x, why in source.suspects.items()
                if x not in tried or (tried[x] != why and tried[x].together > 1)
            }
            if not new:
                break
            tried |= new
            planned = plans.probes(source, new, not one_by_one)
        if count < at_least and (filler := plans.filler(source, self._ledger.may_fill)):
            yield from self._loads([filler] * (at_least - count))

    def _loads(self, planned: Iterable[Plan]) -> Iterator[Load]:
        remaining = iter(planned)
        if (first := next(remaining, None)) is None:
            return  # without starting the workers
        ours, theirs = itertools.tee(itertools.chain([first], remaining))
        values = feeding.load(self._loader, ([*plan.rows] for plan in theirs))
        yield from ((plan, values.__next__) for plan in ours)

    def _of_stream(self, at_least: int) -> Iterator[Load]:
        stream, count = Stream(self._source, self._ledger.wanted, self._held), 0
        for plan in stream.plans(self._loader.dataset):  # type: ignore[arg-type]
            count += 1
            yield plan, self._collating([self._held[row] for row in plan.rows])
        for _ in range(at_least - count if stream.spare else 0):
            yield Plan(()), self._collating(stream.spare * self._source.batch_size)

    def _collating(self, samples: list[Any]) -> Callable[[], Any]:
        loader = self._loader
        given = samples[0] if loader.batch_sampler is None else list(map(_own_copy, samples))
        return lambda: loader.collate_fn(given)

    def _finding(self, position: int, fault: Fault) -> Finding:
        if self._source.is_stream:
            return Finding(position, fault, Identifier()(None, 0, self._held.get(position)))
        dataset, index = in_base(self._loader.dataset, position)
        identify = Identifier.among(frame for frame, _ in stack())
        sample = None
        with self._loading(), contextlib.suppress(Exception):  # that may be its very fault
            sample = self._loader.dataset[position]
        return Finding(index, fault, identify(dataset, index, sample))


def new_source(dataset_key: DatasetKey, loader: Loader) -> Source:
    is_stream = isinstance(loader.dataset, IterableDataset)
    return Source(dataset_key, is_stream, plans.batch_size(loader))


def _own_copy(sample: Any) -> Any:
    """Returns a dict anew, since a collate function may take its entries out."""
    return dict(sample) if type(sample) is dict else sample

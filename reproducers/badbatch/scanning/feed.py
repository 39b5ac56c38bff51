"""Loads the batches of a scan from a loader's data set, and hands them to the script."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from badbatch.capturing.identifiers import Identifier, in_base
from badbatch.hooks import feeding
from badbatch.hooks.feeding import Loader
from badbatch.scanning import plans
from badbatch.scanning.handed import Handed, Pass
from badbatch.scanning.ledger import DatasetKey, Fault, Finding, Source, State
from badbatch.scanning.plans import Plan
from badbatch.scanning.scanner import Scanner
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
            new = {x: why for x, why in source.suspects.items() if tried.get(x) != why}
            # A probe that failed again is the same suspicion at another step, and is no news.
            new = {x: why for x, why in new.items() if x not in tried or tried[x].together > 1}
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
        """Reads the stream in this process, so that its samples have an order and can be kept."""
        source, wanted, held = self._source, self._ledger.wanted, self._held
        pending: list[int] = []
        tried: set[int] = set()
        spare: deque[Any] = deque(maxlen=1)  # a sample for fillers
        count = 0

        def ready(is_last: bool) -> Iterator[Plan]:
            if len(pending) == source.batch_size or (pending and is_last):
                rows = pending.copy()
                pending.clear()
                yield Plan((rows * source.batch_size)[: source.batch_size], rows)
            elif pending:
                return
            for position in list(held):
                is_due = wanted is not None or source.states[position] == State.SUSPECT
                if source.is_open(position) and is_due and position not in tried:
                    tried.add(position)
                    yield plans.copies(source, position)
                if not source.is_open(position):
                    sample = held.pop(position)
                    spare.extend([sample] * (source.states[position] == State.PASSED))

        stream = enumerate(self._loader.dataset)  # type: ignore[arg-type, var-annotated]
        for position, sample in itertools.islice(stream, max(wanted) + 1 if wanted else None):
            if position == len(source.states):
                is_wanted = wanted is None or position in wanted
                source.states.append(State.PENDING if is_wanted else State.OUTSIDE)
            if source.is_open(position):
                held[position] = sample
                if wanted is None and source.states[position] == State.PENDING:
                    pending.append(position)
            elif source.states[position] != State.BAD:
                spare.append(sample)
                if source.is_counted and not source.left:
                    break
            for count, plan in enumerate(ready(is_last=False), count + 1):  # noqa: B007, B020
                yield plan, self._collating([held[row] for row in plan.rows])
        source.is_counted = True
        for count, plan in enumerate(ready(is_last=True), count + 1):  # noqa: B007, B020
            yield plan, self._collating([held[row] for row in plan.rows])
        for _ in range(at_least - count if spare else 0):
            yield Plan(()), self._collating([*spare] * source.batch_size)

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

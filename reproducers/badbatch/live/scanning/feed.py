"""Loads the batches of a scan from a loader's data set, and hands them to the script."""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import default_collate

from badbatch.hooks import feeding
from badbatch.hooks.feeding import Loader
from badbatch.hooks.sites import stack
from badbatch.integrations.datasets import is_table
from badbatch.live.samples.identifiers import in_base, keys_of
from badbatch.live.samples.marks import mark_of
from badbatch.live.scanning import plans, sampling, wanted
from badbatch.live.scanning.ledger import Conviction, Fault, LoaderLoop, ScanBatch, State
from badbatch.live.scanning.pending import Pass, PendingBatch
from badbatch.live.scanning.plans import Companions, Probes
from badbatch.live.scanning.scanner import Scanner
from badbatch.live.scanning.stream import Stream
from badbatch.live.scopes import at_hand

Load = tuple[ScanBatch, Callable[[], Any]]  # a batch, and the function that returns its value
MAX_FAILED_FILLERS = 8


class Feed:
    """Hands out the batches of one pass over a loader."""

    def __init__(self, scanner: Scanner, loop: LoaderLoop, loader: Loader) -> None:
        """Raises `TypeError` or `IndexError` if the loader does not draw by position."""
        self._scanner, self._ledger = scanner, scanner.ledger
        self._loop, self._loader = loop, loader
        self._pass = Pass(loop, self._conviction, loader.collate_fn is default_collate)
        self._stream = Stream(loop, self._ledger, not loader.drop_last)
        self._order: list[Any] = []
        self.handed = self.cleared = 0
        with scanner.loading():
            self._count()

    def batches(
        self, most: float = math.inf, wants_more: Callable[[], bool] = lambda: False
    ) -> Iterator[PendingBatch]:
        """Yields what is left to check, and then fillers for as long as they are wanted.

        It never yields more than `most`. What does not fit is left for the next pass.
        """
        loads = self._loads(wants_more)
        while batch := self._next_for_a_step(loads, most):
            self.handed += 1
            self._scanner.hand_out(batch)
            yield batch
            self._loop.is_looped = True
            self._scanner.on_next_batch_requested(self._pass)

    def _next_for_a_step(self, loads: Iterator[Load], most: float) -> PendingBatch | None:
        """Settles each batch on the way that cannot be loaded, or that needs no step."""
        scanner = self._scanner
        with scanner.loading():
            while True:
                scanner.tell_in_flight()
                if (load := next(loads, None)) is None or self.handed >= most:
                    return None
                batch = PendingBatch(self._pass, load[0], None)
                scanner.tell_in_flight(loading=batch)
                try:
                    batch.value = load[1]()
                except Exception as error:
                    scanner.fail_to_load(batch, error)
                    continue
                if not (self._ledger.is_quick and scanner.clears_without_a_step(batch)):
                    return batch
                self.cleared += 1

    def _count(self) -> None:
        loop, loader, ledger = self._loop, self._loader, self._ledger
        if loop.is_stream:
            return
        if ledger.wanted is not None and not loop.is_counted:
            wanted.select(sampling.own_order(loader, loop), loader.dataset, loop, ledger)
        elif ledger.wanted is None and not (loop.is_done and State.OUTSIDE not in loop.states):
            self._order = sampling.own_order(loader, loop)
            sampling.count(self._order, loader, loop, ledger)

    def _loads(self, wants_more: Callable[[], bool]) -> Iterator[Load]:
        loop, has_checked = self._loop, False
        for load in self._of_stream() if loop.is_stream else self._by_index():
            has_checked = bool(load[0].subjects)
            yield load
        companions = self._stream.companions() if loop.is_stream else Companions(loop)
        if companions and loop.short_size and not self._pass.has_size(loop.short_size):
            yield from self._loading([companions.control(loop.short_size)])
        elif companions and has_checked and (self._pass.waiting or self._pass.reads_ahead):
            # Only a later batch shows that the script passed over the last one, and is not still
            # holding it. And a last suspect would be blamed for what follows the loop.
            yield from self._loading([companions.control()])
        failures = 0
        fillers = self._loading(self._fillers(companions))
        while failures < MAX_FAILED_FILLERS and wants_more() and (filler := next(fillers, None)):
            before = self.handed
            yield filler
            failures += self.handed == before

    def _fillers(self, companions: Companions) -> Iterator[ScanBatch]:
        loop, held = self._loop, self._stream.held
        witnesses = loop.witnesses if self._ledger.may_fill else []
        untried = itertools.chain(plans.having(loop, State.PENDING), witnesses)
        at_hand = (x for x in untried if x in held or not loop.is_stream)
        rows = [*itertools.islice(at_hand, loop.batch_size)]
        while companions or rows:
            yield companions.control() if companions else ScanBatch(companions.filled(rows))

    def _by_index(self) -> Iterator[Load]:
        loop, probes = self._loop, Probes(self._loop)
        lead = max(0, loop.lead - loop.attempt.handed)
        leading = itertools.islice(self._fillers(Companions(loop)), lead)
        first = probes.plans(Companions(loop))
        yield from self._loading(itertools.chain(leading, first, self._first_looks()))
        is_called = State.PENDING in (loop.states[x] for x in loop.witnesses)
        if is_called and loop.suspects:
            yield from self._loading(self._first_looks())
        while planned := probes.plans(Companions(loop)):
            yield from self._loading(planned)

    def _first_looks(self) -> Iterator[ScanBatch]:
        if self._loop.asked is not None:
            return plans.looks_at_asked(self._loop, self._ledger.goes_by_index)
        return plans.first_looks(self._loop, self._order)

    def _of_stream(self) -> Iterator[Load]:
        return self._loading(self._stream.plans(self._loader.dataset))  # type: ignore[arg-type]

    def _loading(self, planned: Iterable[ScanBatch]) -> Iterator[Load]:
        remaining = iter(planned)
        if self._loop.is_stream:
            yield from ((plan, self._collating(plan)) for plan in remaining)
        elif self._ledger.careful_for > 0:  # a worker that reads ahead may die of a later batch
            yield from ((plan, functools.partial(self._alone, plan)) for plan in remaining)
        elif first := next(remaining, None):  # or the workers would start for nothing
            ours, theirs = itertools.tee(itertools.chain([first], remaining))
            next_value = feeding.load(self._loader, ([*plan.rows] for plan in theirs))
            yield from ((plan, next_value) for plan in ours)

    def _alone(self, plan: ScanBatch) -> Any:
        return feeding.load(self._loader, [[*plan.rows]], most_workers=1)()

    def _collating(self, plan: ScanBatch) -> Callable[[], Any]:
        # A collate function may take a dict's entries out.
        held = (self._stream.held[row] for row in plan.rows)
        samples = [copy.copy(each) if type(each) is dict else each for each in held]
        given: Any = samples[0] if self._loader.batch_sampler is None else samples
        return lambda: self._loader.collate_fn(given)

    def _conviction(self, position: int, fault: Fault) -> Conviction:
        if self._loop.is_stream:
            held = self._stream.held.get(position)
            content = "" if held is None else mark_of(held).content
            return Conviction(position, fault, keys_of(held), content)
        dataset, index = in_base(self._loader.dataset, position)
        tables = at_hand((frame for frame, _ in stack()), is_table)
        sample = None
        with self._scanner.loading(), contextlib.suppress(Exception):
            if not fault.is_of_loading:  # which may kill the process
                sample = self._loader.dataset[position]
        return Conviction(index, fault, keys_of(sample, dataset, index, tables))

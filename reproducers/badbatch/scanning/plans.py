"""Decides which samples go into each batch of a scan.

A suspect is tried in a batch of the usual size, since a script may count on that. The other rows
are samples that have passed, or else copies.
"""

import itertools
import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch.utils import data

from badbatch.capturing.identifiers import in_base
from badbatch.hooks.feeding import Loader
from badbatch.scanning.ledger import Source, State, Suspicion

MAX_COMPANIONS = 4096

# These draw from the whole data set, though one epoch on one rank may miss a part of it.
_COVERING = (data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)


@dataclass(frozen=True)
class Plan:
    """One batch."""

    rows: Sequence[int]  # positions in the data set
    subjects: Sequence[int] = ()  # those that it is to check. A filler has none
    is_probe: bool = False  # a fault in it can only come from its subjects
    is_control: bool = False  # all of its rows have passed before


def own_order(loader: Loader) -> Iterator[Sequence[int]]:
    """Returns batches as the loader would make them, so that they mix their samples as usual.

    Raises `TypeError` if its sampler yields anything but positions.
    """
    size = len(loader.dataset)  # type: ignore[arg-type]
    batches, sampler = loader.batch_sampler, loader.sampler
    if batches is not None and type(batches) is not data.BatchSampler:
        return iter([[*map(operator.index, each)] for each in itertools.islice(batches, size)])
    sampler = getattr(batches, "sampler", sampler)
    drawn = array("q", map(operator.index, itertools.islice(sampler, size)))
    if isinstance(sampler, _COVERING):
        weights = getattr(sampler, "weights", None)
        drawn.extend(range(size) if weights is None else weights.nonzero().flatten().tolist())
    return chunks(_distinct(drawn, size), batch_size(loader))


def batch_size(loader: Loader) -> int:
    return int(loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1)


def count(source: Source, loader: Loader, wanted: frozenset[int] | None) -> None:
    """Marks the samples that the loader draws as pending."""
    states = bytearray(len(loader.dataset))  # type: ignore[arg-type]
    for batch in own_order(loader):
        source.batch_size = max(source.batch_size, len(batch))
        for position in batch:
            if wanted is None or in_base(loader.dataset, position)[1] in wanted:
                states[position] = State.PENDING
    source.states, source.is_counted = states, True


def first_looks(source: Source, loader: Loader, one_by_one: bool) -> Iterator[Plan]:
    """Yields batches for the samples that have not been tried yet."""
    if State.PENDING not in source.states:
        return
    if one_by_one:
        yield from (copies(source, x) for x in _having(source, State.PENDING))
        return
    is_fresh, is_planned = not (source.checked or source.suspects), bytearray(len(source.states))

    def unplanned(positions: Iterable[int]) -> Iterator[int]:
        for position in positions:
            if source.states[position] == State.PENDING and not is_planned[position]:
                is_planned[position] = True
                yield position

    # After the first pass, what is left of each batch is joined to full ones.
    own = own_order(loader)
    batches = own if is_fresh else chunks(unplanned(itertools.chain(*own)), source.batch_size)
    for batch in batches:
        if subjects := [*unplanned(batch)] if is_fresh else batch:
            is_short = loader.drop_last or not is_fresh
            yield Plan(_filled(source, batch) if is_short else batch, subjects)
    for batch in chunks(unplanned(range(len(source.states))), source.batch_size):
        yield Plan(_filled(source, batch), batch)


def probes(source: Source, suspects: dict[int, Suspicion], with_others: bool) -> Iterator[Plan]:
    """Yields batches that tell the suspects apart. Those that may end the script come first."""
    healthy = [*itertools.islice(_having(source, State.PASSED), MAX_COMPANIONS * with_others)]
    companions = itertools.cycle(healthy)  # each batch gets others, so that no two look alike

    def filled(subjects: Sequence[int]) -> list[int]:
        others = companions if healthy else itertools.cycle(subjects)
        return [*subjects, *itertools.islice(others, max(0, source.batch_size - len(subjects)))]

    ordered = sorted(suspects, key=lambda position: not suspects[position].fault.is_fatal)
    for suspicion, group in itertools.groupby(ordered, key=suspects.__getitem__):
        for subjects in chunks(group, suspicion.together):
            rows = filled(subjects)
            if healthy and len(subjects) == 1 and not suspicion.fault.is_fatal:
                # This fails too if the fault lies in another row, or in a state that steps hand on.
                yield Plan([next(companions), *rows[1:]], is_control=True)
            yield Plan(rows, subjects, is_probe=True)
    if suspects and healthy:  # or the last suspect would be blamed for what follows the loop
        yield Plan(filled(()))


def filler(source: Source, may_be_any: bool) -> Plan | None:
    """Returns a batch that checks nothing, for a script that cannot do with an empty loader."""
    for state in (State.PASSED, State.PENDING, *[State.OUTSIDE] * may_be_any):
        if rows := [*itertools.islice(_having(source, state), source.batch_size)]:
            return Plan(_filled(source, rows))
    return None


def copies(source: Source, position: int) -> Plan:
    return Plan([position] * source.batch_size, [position], is_probe=True)


def length(source: Source, one_by_one: bool) -> int:
    """Returns how many batches a pass needs to finish the source, if no new fault turns up."""
    pending = source.states.count(State.PENDING)
    looks = pending if one_by_one else -(-pending // source.batch_size)
    return looks + sum(1 for _ in probes(source, source.suspects, not one_by_one))


def chunks(items: Iterable[int], size: int) -> Iterator[Sequence[int]]:
    remaining = iter(items)
    return iter(lambda: [*itertools.islice(remaining, size)], [])


def _filled(source: Source, rows: Sequence[int]) -> list[int]:
    return [*itertools.islice(itertools.cycle(rows), max(len(rows), source.batch_size))]


def _having(source: Source, state: State) -> Iterator[int]:
    position = -1
    while (position := source.states.find(state, position + 1)) >= 0:
        yield position


def _distinct(positions: Iterable[int], size: int) -> Iterator[int]:
    is_seen = bytearray(size)
    for position in positions:
        if not is_seen[position]:
            is_seen[position] = True
            yield position

"""Runs one probe of axis discovery, and retries it with guesses at the fields that went stale."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import islice

import numpy as np

from badbatch.batch.axis import Dim
from badbatch.batch.cut import Plan
from badbatch.batch.dependent_fields import DependentField, possible_dependents
from badbatch.batch.layout import Layout
from badbatch.batch.row_columns import holds_images, is_table
from badbatch.batch.tree import Node, Place
from badbatch.search.search import Candidate

log = logging.getLogger(__name__)

MAX_GUESSES = 6  # dependent fields tried after one broken probe


class Reach(IntEnum):
    """How far the model ran in a probe."""

    BROKEN = 0  # the cut caused a failure that the whole batch does not have
    UNKNOWN = 1  # a failure that the whole batch has too ended the run early
    END = 2


_OUTCOMES = {
    Reach.BROKEN: "the cut causes another failure",
    Reach.UNKNOWN: "the original failure ends the run early",
    Reach.END: "the model runs to the end",
}


@dataclass(frozen=True)
class Evidence:
    """What a probe showed."""

    reach: Reach
    suspects: tuple[str, ...] = ()  # leaves that fed an index which the cut put out of range
    read: frozenset[str] = frozenset()  # leaves that an operator read
    behaviour: object = None  # equal for two runs that did the same work with the same result
    reason: str = ""  # the failure that broke the probe, for the log


@dataclass(frozen=True)
class Probed:
    """Some axes, a cut along them, and what the model did with that cut."""

    layout: Layout
    base: Candidate
    evidence: Evidence


@dataclass(frozen=True)
class Prober:
    probe: Callable[[Plan], Evidence]
    known_axes: int  # the axes after these are the ones on trial

    def run(self, layout: Layout, candidate: Candidate) -> Probed:
        candidate = layout.settle(candidate)
        evidence = self.probe(layout.plan(candidate))
        tried = list(zip(layout.axes, candidate, strict=True))[self.known_axes :]
        sizes = " and ".join(f"{listed(axis.dims)} at size {len(kept)}" for axis, kept in tried)
        reason = evidence.reason.strip().partition("\n")[0]
        log.debug("probed %s: %s%s", sizes, _OUTCOMES[evidence.reach], reason and f" ({reason})")
        return Probed(layout, candidate, evidence)

    def mended(self, cut: Probed, needed: Reach, before: Candidate, changed: int) -> Probed:
        """Retries a broken probe with guessed dependent fields. Returns `cut` if none helps.

        `before` is the candidate that `cut` was run with, before any flat items were dropped.
        `changed` is the number of the axis whose cut may have made a field stale.
        """
        if cut.evidence.reach >= needed:
            return cut
        for number, dependents in islice(_guesses(cut, changed), MAX_GUESSES):
            log.debug("checking whether %s", dependents[0])
            axes = list(cut.layout.axes)
            axes[number] = replace(axes[number], dependents=axes[number].dependents + dependents)
            tried = self.run(replace(cut.layout, axes=tuple(axes)), before)
            if tried.evidence.reach >= needed:
                return tried
            cured = set(cut.evidence.suspects) - set(tried.evidence.suspects)
            if any(dependent.path in cured for dependent in dependents):
                # This guess was right, and another field is stale too.
                return self.mended(tried, needed, before, changed)
        return cut


def listed(dims: Iterable[Dim]) -> str:
    return ", ".join(map(str, dims))


def _guesses(cut: Probed, changed: int) -> Iterator[tuple[int, tuple[DependentField, ...]]]:
    """Yields fields that may have gone stale, with the number of the axis that they describe."""
    layout = cut.layout
    plan = layout.plan(cut.base)
    known = {dependent.path for axis in layout.axes for dependent in axis.dependents}
    leaves = [layout.nodes[path] for path in cut.evidence.suspects] or sorted(
        (leaf for leaf in layout.root.leaves() if len(leaf.shape) < 2 or is_table(leaf)),
        key=lambda leaf: len(leaf.shape) > 1,
    )
    # A new cut of rows also cuts the flat axes below them.
    for number in [changed, *(each.flat for each in layout.segments if each.rows == changed)]:
        dims = layout.axes[number].dims
        dim = next((each for each in dims if each.blocks == 1), dims[0])
        places = [place for place in dim.places if layout.is_alive(place[0], plan)]
        scopes = {layout.nodes[path].within: (path, at) for path, at in places}
        guesses: dict[tuple[str, str, int | None], list[DependentField]] = {}
        for leaf in leaves:
            target = scopes.get(leaf.within) or scopes.get(())
            if not target or leaf.path in known:
                continue
            for dependent in _possible(leaf, target, dim):
                if _is_worth_a_probe(dependent, leaf, cut, number):
                    key = leaf.pattern, dependent.kind, dependent.column
                    guesses.setdefault(key, []).append(dependent)
        yield from ((number, tuple(dependents)) for dependents in guesses.values())


def _possible(leaf: Node, target: Place, dim: Dim) -> Iterator[DependentField]:
    if dim.blocks == 1:
        yield from possible_dependents(leaf, target, dim.size)
    elif type(leaf.value) is int and leaf.value == dim.axis_size:
        yield DependentField("stride", leaf.path, target)


def _is_worth_a_probe(dependent: DependentField, leaf: Node, cut: Probed, number: int) -> bool:
    if dependent.kind != "rows":
        return len(leaf.shape) < 2 or leaf.path in cut.evidence.suspects
    own = cut.layout.axis_at((leaf.path, 0))
    if own == number:  # a table with one item per row can only number the rows in order
        return np.array_equal(dependent.values(leaf), np.arange(leaf.shape[0]))
    # Items go with their rows, so they need an axis. A cut of the columns would move this one.
    if own is None or cut.layout.axis_at((leaf.path, 1)) is not None:
        return False
    # An unsorted column that indexes a mere matrix holds ids into a lookup table, not rows.
    nodes = (cut.layout.nodes[dim.paths[0]] for dim in cut.layout.axes[number].dims)
    is_sorted = bool(np.all(np.diff(dependent.values(leaf)) >= 0))
    return is_sorted or any(holds_images(node) or node.is_target for node in nodes)

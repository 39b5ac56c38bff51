"""Finds the axes of a batch by cutting it and running the model.

Equal sizes only suggest that dimensions belong together. The test is a *probe*: cut them, and see
whether the model still runs to the end while the guard repairs the bad value. A probe avoids size
1, which would broadcast. It runs on the batch as cut by the axes found so far, so probes get cheap.

Take a translation batch: `source [32, 20]`, `target [32, 20]`, `style [32, 8]`, and `last [32]`,
the index of each source's last token. `source:1` means dimension 1 of `source`.

1. Group the dimensions by size: four of size 32, two of size 20, and one of size 8.
2. Cut all four of size 32 to 3. The model runs, so they are an axis. Try to split it, by giving
   some of them 3 rows and the others 4. Each such probe fails, so it stays one axis.
3. Cut `source:1` and `target:1` to 5, a size that no other axis has. An index from `last` is now
   out of range, so guess that `last` describes this axis, rewrite it, and probe again. The model
   runs, so they are an axis and `last` is a dependent field.
4. Try to split that axis. The model runs with lengths 6 and 5, and with 5 and 6, so the lengths
   were equal by chance. They become two axes.
5. Cut `style:1` to 3, 4 and 7. A `Linear` rejects each size, so the dimension stays whole.

Each decision is logged, and `badbatch shrink -v` shows the log.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import chain, islice

from badbatch.axes import dims as grouping
from badbatch.axes.axis import Axis, Dim, Group
from badbatch.axes.cut import Plan
from badbatch.axes.dependent_fields import DependentField, possible_dependents
from badbatch.axes.layout import Layout
from badbatch.axes.names import named
from badbatch.search.kept import Kept
from badbatch.search.search import Candidate

log = logging.getLogger(__name__)

MAX_GROUPS = 32  # groupings tried for dimensions of one size; all of them, for up to five
LIKELY_GROUPS = 6  # the first ones are tried at every probe size, and the rest at one
MAX_GUESSES = 6  # dependent fields tried after one broken probe
LONGEST_OPTION = 4  # a lone list of plain values this short is a setting, such as `scales`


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
class _State:
    """The axes so far, the cut that further probes start from, and what that cut's probe showed."""

    layout: Layout
    base: Candidate
    evidence: Evidence


def find_axes(
    layout: Layout,
    best: Candidate,
    evidence: Evidence,
    depth: int,
    dependents: Sequence[DependentField],
    probe: Callable[[Plan], Evidence],
) -> Layout:
    """Returns `layout` with the axes that lie `depth` lists deep, in the items that `best` keeps.

    `evidence` is from a run of `best`, and `dependents` are the fields known from their values.
    """
    finder = _Finder(_State(layout, best, evidence), dependents, probe)
    dims = grouping.all_dims(layout, dependents)
    for group in _by_size(layout, layout.plan(best), dims, depth, dependents):
        while free := finder.unowned(group):
            if not finder.add_axes(free, dims):
                log.debug("%s stays whole: no probe showed that it can be cut", _listed(free))
                break
    return named(finder.state.layout)


@dataclass
class _Finder:
    state: _State
    dependents: Sequence[DependentField]
    probe: Callable[[Plan], Evidence]

    def unowned(self, dims: Iterable[Dim]) -> Group:
        owners = self.state.layout.owners
        return tuple(dim for dim in dims if next(dim.places) not in owners)

    def add_axes(self, dims: Group, everything: Sequence[Dim]) -> bool:
        """Adds some of `dims` as one axis or several. Returns False if none of them can be cut."""
        layout = self.state.layout
        plan = layout.plan(self.state.base)
        others = [
            dim
            for dim in self.unowned(everything)
            if _holds_arrays(dims, layout) and any(layout.is_alive(x, plan) for x in dim.paths)
        ]
        groups = chain(
            islice(grouping.joint_cuts(dims, layout), MAX_GROUPS),
            islice(grouping.in_step_with(dims, others), LIKELY_GROUPS),
        )
        unsure = None
        for number, group in enumerate(groups):
            likely = number < LIKELY_GROUPS or len(group) == 1 or len(group) > len(dims)
            if unsure and not likely:
                break
            axis = grouping.with_dependents(group, self.dependents)
            cuts = islice(self._probe_cuts(axis.size), None if likely else 1)
            cut = next(
                filter(None, (self._accepted(self.state, axis, kept) for kept in cuts)), None
            )
            if cut and self._is_data(cut):
                if cut.evidence.reach is Reach.END:
                    self._adopt(self._split(cut, len(layout.axes)))
                    return True
                unsure = unsure or cut  # a group that runs to the end would be better evidence
        if unsure:
            self._adopt(unsure)
        return unsure is not None

    def _adopt(self, state: _State) -> None:
        for axis in state.layout.axes[len(self.state.layout.axes) :]:
            log.debug("found an axis of size %d: %s", axis.size, _listed(axis.dims))
            for dependent in axis.dependents:
                log.debug("%s, and is rewritten when that is cut", dependent)
        self.state = state

    def _probe_cuts(self, size: int) -> Iterator[Kept]:
        """Yields the cuts to probe: a small one, then some that suit a minimum size or a stride."""
        # Each axis gets a different size, so that a mismatch between two axes raises an error.
        taken = {len(kept) for kept in self.state.base}
        small = next((n for n in (3, 5, 7, 6, 9, 10) if n not in taken), 3)
        # Any stride that divides the size also divides one of these.
        strided = (size - size // prime for prime in (2, 3, 5, 7, 11, 13) if size % prime == 0)
        for count in dict.fromkeys((small, 32 if size > 64 else 0, *strided, size - 1)):
            if 1 < count < size:
                yield Kept.first(count)
        if size <= 4:  # too short to cut to anything but 1, so it is doubled instead
            yield Kept.of([*range(size)] * 2)

    def _accepted(self, state: _State, axis: Axis, kept: Kept) -> _State | None:
        """Returns `state` plus `axis` cut to `kept`, or None if the model then stops earlier."""
        layout = state.layout.plus(axis)
        cut = self._mended(self._run(layout, (*state.base, kept)), state.evidence.reach)
        if cut.evidence.reach is Reach.UNKNOWN and len(kept) < axis.size:
            # The last indices may not contain the value that ended this run early.
            last = Kept.first(axis.size).between(axis.size - len(kept), axis.size)
            other = self._run(cut.layout, (*state.base, last))
            cut = other if other.evidence.reach is Reach.END else cut
        return cut if cut.evidence.reach >= max(state.evidence.reach, Reach.UNKNOWN) else None

    def _run(self, layout: Layout, candidate: Candidate) -> _State:
        candidate = layout.settle(candidate)
        evidence = self.probe(layout.plan(candidate))
        if log.isEnabledFor(logging.DEBUG):
            new = list(zip(layout.axes, candidate, strict=True))[len(self.state.layout.axes) :]
            sizes = " and ".join(f"{_listed(axis.dims)} at size {len(kept)}" for axis, kept in new)
            reason = evidence.reason.strip().partition("\n")[0]
            log.debug(
                "probed %s: %s", sizes, _OUTCOMES[evidence.reach] + (reason and f" ({reason})")
            )
        return _State(layout, candidate, evidence)

    def _mended(self, cut: _State, needed: Reach) -> _State:
        """Retries a broken probe with guessed dependent fields. Returns `cut` if none helps."""
        if cut.evidence.reach >= needed:
            return cut
        for number, dependents in islice(self._guesses(cut), MAX_GUESSES):
            log.debug("checking whether %s", dependents[0])
            axes = list(cut.layout.axes)
            axes[number] = replace(axes[number], dependents=axes[number].dependents + dependents)
            tried = self._run(replace(cut.layout, axes=tuple(axes)), cut.base)
            if tried.evidence.reach >= needed:
                return tried
            cured = set(cut.evidence.suspects) - set(tried.evidence.suspects)
            if any(dependent.path in cured for dependent in dependents):
                # This guess was right, and another field is stale too.
                return self._mended(tried, needed)
        return cut

    def _guesses(self, cut: _State) -> Iterator[tuple[int, tuple[DependentField, ...]]]:
        """Yields fields that may have gone stale, with the number of the axis they describe."""
        layout, newest = cut.layout, len(cut.layout.axes) - 1
        plan = layout.plan(cut.base)
        known = {dependent.path for axis in layout.axes for dependent in axis.dependents}
        # A new cut of rows also cuts the flat axes below them.
        for number in [newest, *(each.flat for each in layout.segments if each.rows == newest)]:
            dim = layout.axes[number].dims[0]
            places = [place for place in dim.places if layout.is_alive(place[0], plan)]
            scopes = {layout.nodes[path].within: (path, at) for path, at in places}
            leaves = [layout.nodes[path] for path in cut.evidence.suspects] or [
                leaf for leaf in layout.root.leaves() if len(leaf.shape) < 2
            ]
            guesses: dict[tuple[str, str], list[DependentField]] = {}
            for leaf in leaves:
                target = scopes.get(leaf.within) or scopes.get(())
                if target and leaf.path not in known:
                    for dependent in possible_dependents(leaf, target, dim.size):
                        guesses.setdefault((leaf.pattern, dependent.kind), []).append(dependent)
            yield from ((number, tuple(dependents)) for dependents in guesses.values())

    def _is_data(self, cut: _State) -> bool:
        """Whether the newest axis runs along data, and not along an option such as `"mean"`.

        Arrays are always data. A string or a list is data if its length changes the run.
        """
        axis = cut.layout.axes[-1]
        if _holds_arrays(axis.dims, cut.layout):
            return True
        has_arrays = any(leaf.is_array for leaf in cut.layout.root.leaves())
        if has_arrays and len(axis.dims) == 1 and axis.size <= LONGEST_OPTION:
            log.debug("%s is taken for an option: it is short", _listed(axis.dims))
            return False
        # Compare two cuts, not a cut with the whole: every cut of "mean" takes the `else` branch.
        count = axis.size - 1 if len(cut.base[-1]) < axis.size - 1 else 1
        last = Kept.first(axis.size).between(axis.size - count, axis.size)
        other = self._run(cut.layout, (*cut.base[:-1], last))
        if other.evidence.behaviour == cut.evidence.behaviour:
            log.debug("%s is taken for an option: its length changes nothing", _listed(axis.dims))
            return False
        return True

    def _split(self, cut: _State, number: int, longer: Kept | None = None) -> _State:
        """Splits an axis wherever the model runs with either part longer than the other."""
        axis, short = cut.layout.axes[number], cut.base[number]
        before, after = cut.base[:number], cut.base[number + 1 :]

        def is_read(dims: Group) -> bool:
            # An unread field, such as file names, runs at any size but must stay with its rows.
            return any(path in cut.evidence.read for dim in dims for path in dim.paths)

        def runs(layout: Layout, first: Kept, *last: Kept) -> bool:
            return self._run(layout, (*before, first, *after, *last)).evidence.reach is Reach.END

        parts = [
            (part, rest)
            for part in islice(grouping.parts_of(axis.dims, cut.layout), MAX_GROUPS)
            if is_read(part) and is_read(rest := tuple(d for d in axis.dims if d not in part))
        ]
        if not parts:
            return cut
        if longer is None:
            longer = short.restored(len(short) + 1, axis.size)
            if len(short) >= axis.size or not runs(cut.layout, longer):
                longer = Kept.first(axis.size)
        for part, rest in parts:
            axes = list(cut.layout.axes)
            axes[number] = grouping.with_dependents(part, axis.dependents)
            layout = replace(
                cut.layout, axes=(*axes, grouping.with_dependents(rest, axis.dependents))
            )
            if runs(layout, longer, short) and runs(layout, short, longer):
                log.debug(
                    "%s and %s are separate axes: the model runs when their sizes differ",
                    _listed(part),
                    _listed(rest),
                )
                apart = replace(cut, layout=layout, base=(*cut.base, short))
                return self._split(self._split(apart, number, longer), len(axes), longer)
        return cut


def _listed(dims: Group) -> str:
    return ", ".join(f"{dim.label}:{dim.dim}" for dim in dims)


def _holds_arrays(dims: Group, layout: Layout) -> bool:
    return any(leaf.is_array for dim in dims for leaf in layout.nodes[dim.paths[0]].leaves())


def _by_size(
    layout: Layout,
    plan: Plan,
    dims: Sequence[Dim],
    depth: int,
    dependents: Sequence[DependentField],
) -> list[Group]:
    """Groups the dimensions by size. Outer ones come first, since they shrink the batch most."""

    def depth_of(dim: Dim) -> int:
        return len(layout.nodes[dim.paths[0]].within)

    groups: dict[int, list[Dim]] = {}
    for dim in dims:
        due = depth_of(dim) <= depth or not dim.ragged
        if dim.axis_size > 1 and due and any(layout.is_alive(path, plan) for path in dim.paths):
            groups.setdefault(dim.axis_size, []).append(dim)
    # Rows cannot be dropped before the flat axes that they divide are known.
    flat = {dependent.target for dependent in dependents if dependent.kind in ("offsets", "counts")}
    flat |= {(dependent.path, 0) for dependent in dependents if dependent.kind == "rows"}

    def order(group: list[Dim]) -> tuple[bool, int, int]:
        is_flat = any(next(dim.places) in flat for dim in group)
        return not is_flat, min(dim.dim for dim in group), -len(group)

    current = (group for group in groups.values() if depth in map(depth_of, group))
    return [tuple(group) for group in sorted(current, key=order)]

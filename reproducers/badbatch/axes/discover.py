"""Finds the axes of a batch by experiment.

Equal sizes only suggest that dimensions belong together. The test is a *probe*: cut them, and see
whether the model still runs to the end while the guard repairs the bad value. A probe never cuts
to size 1, which would broadcast, and runs on the batch as cut by the axes found before it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import chain, islice

from badbatch.axes import dims as grouping
from badbatch.axes.cut import Plan
from badbatch.axes.dependent_fields import DependentField, possible_dependents
from badbatch.axes.dims import Group
from badbatch.axes.layout import Axis, Dim, Layout
from badbatch.search.kept import Kept
from badbatch.search.search import Candidate

MAX_GROUPS = 32  # groupings tried for dimensions of one size; all of them, for up to five
LIKELY_GROUPS = 6  # the first ones are tried at every probe size, and the rest at one
MAX_GUESSES = 6  # guesses at a stale value, for one probe
LONGEST_OPTION = 4  # a lone list of plain values this short is a setting, such as `scales`


class Reach(IntEnum):
    BROKEN = 0  # the cut made a failure of its own
    UNKNOWN = 1  # a failure that the whole batch has too ended the run early
    END = 2


@dataclass(frozen=True)
class Evidence:
    """What a probe showed."""

    reach: Reach
    suspects: tuple[str, ...] = ()  # leaves that fed an index which the cut put out of range
    read: frozenset[str] = frozenset()  # leaves that an operator read
    behaviour: object = None  # equal for two runs that did the same work with the same result


@dataclass(frozen=True)
class _State:
    """Axes, a cut of them that the model accepts, and the probe that showed it."""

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
    """Adds the axes that lie `depth` lists deep, in the items that `best` keeps."""
    finder = _Finder(_State(layout, best, evidence), dependents, probe)
    dims = grouping.all_dims(layout, dependents)
    for group in _by_size(layout, layout.plan(best), dims, depth, dependents):
        while (free := finder.unowned(group)) and finder.add_axes(free, dims):
            pass
    return _named(finder.state.layout)


@dataclass
class _Finder:
    state: _State
    dependents: Sequence[DependentField]
    probe: Callable[[Plan], Evidence]

    def unowned(self, dims: Iterable[Dim]) -> Group:
        owners = self.state.layout.owners
        return tuple(dim for dim in dims if next(dim.places) not in owners)

    def add_axes(self, dims: Group, everything: Sequence[Dim]) -> bool:
        """Finds some of `dims` that can be cut, and adds them as one axis or several."""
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
                    self.state = self._split(cut, len(layout.axes))
                    return True
                unsure = unsure or cut  # a group that runs to the end would be better evidence
        self.state = unsure or self.state
        return unsure is not None

    def _probe_cuts(self, size: int) -> Iterator[Kept]:
        """Small if possible, then sizes that keep a minimum length or a multiple."""
        # Two axes cut to one size would seem to agree where they only happen to.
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
        """`state` with one more axis cut to `kept`, if the model gets as far as it did."""
        layout = state.layout.plus(axis)
        cut = self._mended(self._run(layout, (*state.base, kept)), state.evidence.reach)
        if cut.evidence.reach is Reach.UNKNOWN and len(kept) < axis.size:
            # Other indices may leave the early failure out, and show more.
            last = Kept.first(axis.size).between(axis.size - len(kept), axis.size)
            other = self._run(cut.layout, (*state.base, last))
            cut = other if other.evidence.reach is Reach.END else cut
        return cut if cut.evidence.reach >= max(state.evidence.reach, Reach.UNKNOWN) else None

    def _run(self, layout: Layout, candidate: Candidate) -> _State:
        candidate = layout.settle(candidate)
        return _State(layout, candidate, self.probe(layout.plan(candidate)))

    def _mended(self, cut: _State, needed: Reach) -> _State:
        """Looks for values that went stale, and makes them follow the axis that they describe."""
        if cut.evidence.reach >= needed:
            return cut
        for number, dependents in islice(self._guesses(cut), MAX_GUESSES):
            axes = list(cut.layout.axes)
            axes[number] = replace(axes[number], dependents=axes[number].dependents + dependents)
            tried = self._run(replace(cut.layout, axes=tuple(axes)), cut.base)
            if tried.evidence.reach >= needed:
                return tried
            cured = set(cut.evidence.suspects) - set(tried.evidence.suspects)
            if any(dependent.path in cured for dependent in dependents):  # one down, more to go
                return self._mended(tried, needed)
        return cut

    def _guesses(self, cut: _State) -> Iterator[tuple[int, tuple[DependentField, ...]]]:
        layout, newest = cut.layout, len(cut.layout.axes) - 1
        plan = layout.plan(cut.base)
        tied = {dependent.path for axis in layout.axes for dependent in axis.dependents}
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
                if target and leaf.path not in tied:
                    for dependent in possible_dependents(leaf, target, dim.size):
                        guesses.setdefault((leaf.pattern, dependent.kind), []).append(dependent)
            yield from ((number, tuple(dependents)) for dependents in guesses.values())

    def _is_data(self, cut: _State) -> bool:
        """Text and lists of plain values may be options. They are data if their length shows."""
        axis = cut.layout.axes[-1]
        if _holds_arrays(axis.dims, cut.layout):
            return True
        has_arrays = any(leaf.is_array for leaf in cut.layout.root.leaves())
        if has_arrays and len(axis.dims) == 1 and axis.size <= LONGEST_OPTION:
            return False
        # Two cuts are compared, since any cut of an option takes the same other branch.
        count = axis.size - 1 if len(cut.base[-1]) < axis.size - 1 else 1
        last = Kept.first(axis.size).between(axis.size - count, axis.size)
        other = self._run(cut.layout, (*cut.base[:-1], last))
        return other.evidence.behaviour != cut.evidence.behaviour

    def _split(self, cut: _State, number: int, longer: Kept | None = None) -> _State:
        """Parts an axis whose dimensions the model also takes at different sizes, either way."""
        axis, short = cut.layout.axes[number], cut.base[number]
        before, after = cut.base[:number], cut.base[number + 1 :]

        def is_read(dims: Group) -> bool:
            # What nothing reads shows no link, and so stays with the rows that it came with.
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
                apart = replace(cut, layout=layout, base=(*cut.base, short))
                return self._split(self._split(apart, number, longer), len(axes), longer)
        return cut


def _holds_arrays(dims: Group, layout: Layout) -> bool:
    return any(leaf.is_array for dim in dims for leaf in layout.nodes[dim.paths[0]].leaves())


def _by_size(
    layout: Layout,
    plan: Plan,
    dims: Sequence[Dim],
    depth: int,
    dependents: Sequence[DependentField],
) -> list[Group]:
    """Dimensions of equal size, in an order that makes the batch small early."""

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


def _named(layout: Layout) -> Layout:
    axes: list[Axis] = []
    flats = {each.flat for each in layout.segments}
    for number, axis in enumerate(layout.axes):
        names = [each.name for each in axes]
        nodes = [(layout.nodes[dim.paths[0]], dim.dim) for dim in axis.dims]
        image = {len(x.shape) - at for x, at in nodes if len(x.shape) + len(x.within) == 4 and at}
        if number in flats:
            stem = "items"
        elif "batch" not in names and not any(isinstance(x.value, str) for x, _ in nodes):
            stem = "batch"
        else:
            stem = "width" if image == {1} else "height" if image == {2} else "length"
        count = sum(name.rstrip("0123456789") == stem for name in names)
        axes.append(replace(axis, name=axis.name or (f"{stem}{count + 1}" if count else stem)))
    return replace(layout, axes=tuple(axes))

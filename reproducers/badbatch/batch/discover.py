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
from itertools import chain, islice, product

from badbatch.batch import dims as grouping
from badbatch.batch.axis import Axis, Dim, Group
from badbatch.batch.cut import Plan
from badbatch.batch.dependent_fields import DependentField
from badbatch.batch.layout import Layout
from badbatch.batch.names import named
from badbatch.batch.probes import Evidence, Probed, Prober, Reach, listed
from badbatch.batch.splitting import masks_last, masks_left_out, split
from badbatch.search.kept import Kept
from badbatch.search.search import Candidate

log = logging.getLogger(__name__)

MAX_GROUPS = 32  # groupings tried for dimensions of one size; all of them, for up to five
LIKELY_GROUPS = 6  # the first ones are tried at every probe size, and the rest at one
LONGEST_OPTION = 4  # a lone list of plain values this short is a setting, such as `scales`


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
    finder = _Finder(Probed(layout, best, evidence), dependents, probe, evidence.reach is Reach.END)
    dims = grouping.all_dims(layout, dependents)
    groups = grouping.by_size(layout, layout.plan(best), dims, depth, dependents)
    finder.add_all_at_once(groups, dims)
    for group in groups:
        while free := finder.free(group):
            if not finder.add_axes(free, dims):
                log.debug("%s stays whole: no probe showed that it can be cut", listed(free))
                break
    return named(finder.state.layout)


@dataclass
class _Finder:
    state: Probed  # the axes so far, and the cut that further probes start from
    dependents: Sequence[DependentField]
    probe: Callable[[Plan], Evidence]
    whole_runs: bool  # the model runs to the end before any probe has cut the batch

    @property
    def prober(self) -> Prober:
        return Prober(self.probe, len(self.state.layout.axes))

    def free(self, dims: Iterable[Dim]) -> Group:
        """Returns those of `dims` that may still become part of an axis."""
        layout = self.state.layout
        found = (dependent for axis in layout.axes for dependent in axis.dependents)
        # Cutting the columns of a table would move the one that numbers its rows.
        fixed = {(x.path, 1) for x in (*self.dependents, *found) if x.column is not None}
        fixed |= {(x.path, 0) for x in layout.graphs if x.dim == 1}  # an edge's two ends
        taken = fixed | layout.owners.keys()
        return tuple(dim for dim in dims if next(dim.places) not in taken)

    def add_all_at_once(self, groups: Sequence[Group], everything: Sequence[Dim]) -> None:
        """Tries rows and length in one probe, which spares a large model rows at full length."""
        layout, dims = self.state.layout, [dim for group in groups for dim in group]
        is_plain = all(layout.nodes[dim.paths[0]].is_array and dim.size > 6 for dim in dims)
        is_padded = all(len({dim.label for dim in group}) == len(group) for group in groups)
        has_rows = len(groups) == 2 and {x.label for x in groups[0]} == {x.label for x in dims}
        if layout.axes or self.dependents or not (is_plain and is_padded and has_rows):
            return
        for group in groups:
            layout = layout.plus(Axis(group))
        cut = self.prober.run(layout, (Kept.first(3), Kept.first(5)))
        if cut.evidence.reach is Reach.END:
            parts = split(self.prober, split(self.prober, cut, 0), 1)
            self._adopt(_in_own_units(parts, everything))

    def add_axes(self, dims: Group, everything: Sequence[Dim]) -> bool:
        """Adds some of `dims` as one axis or several. Returns False if none of them can be cut."""
        layout = self.state.layout
        plan = layout.plan(self.state.base)
        others = [
            dim
            for dim in self.free(everything)
            if _holds_arrays(dims, layout) and any(layout.is_alive(x, plan) for x in dim.paths)
        ]
        groups = chain(
            masks_last(islice(grouping.joint_cuts(dims, layout), MAX_GROUPS), dims, layout),
            islice(grouping.in_step_with(dims, others, self.dependents), LIKELY_GROUPS),
        )
        unsure = None
        for number, group in enumerate(groups):
            likely = number < LIKELY_GROUPS or len(group) == 1 or len(group) > len(dims)
            if unsure and not likely:
                break
            axis = grouping.with_dependents(group, self.dependents)
            cuts = islice(self._probe_cuts(axis), None if likely else 1)
            cut = next(filter(None, (self._accepted(axis, kept) for kept in cuts)), None)
            if cut and self._is_data(cut):
                # A mismatch of sizes may be the bug. Doubling some dimensions alone can cure
                # it, and so can cutting a tensor's length along with its rows.
                is_entangled = len(group) > len(dims) and len({x.label for x in group}) < len(group)
                may_be_cured = unsure and (len(cut.base[-1]) > axis.size or is_entangled)
                if cut.evidence.reach is Reach.END and not may_be_cured:
                    parts = split(self.prober, self._with_masks(cut, dims), len(layout.axes))
                    self._adopt(_in_own_units(parts, everything))
                    return True
                unsure = unsure or cut  # a group that runs to the end would be better evidence
        if unsure:
            self._adopt(unsure)
        return unsure is not None

    def _adopt(self, state: Probed) -> None:
        for axis in state.layout.axes[len(self.state.layout.axes) :]:
            log.debug("found an axis of size %d: %s", axis.size, listed(axis.dims))
            for dependent in axis.dependents:
                log.debug("%s, and is rewritten when that is cut", dependent)
        self.state = state

    def _probe_cuts(self, axis: Axis) -> Iterator[Kept]:
        """Yields the cuts to probe: a small one, then some that suit a minimum size or a stride."""
        size, layout = axis.size, self.state.layout
        # Each axis gets a different size, so that a mismatch between two axes raises an error.
        taken = {len(kept) for kept in self.state.base}
        small = next((n for n in (3, 5, 7, 6, 9, 10) if n not in taken), 3)
        # Any stride that divides the size also divides one of these.
        strided = (size - size // prime for prime in (2, 3, 5, 7, 11, 13) if size % prime == 0)
        # The first items of a sorted table name the first rows, so only the last ones go stale.
        from_end = any(table in axis.dims for table in grouping.row_tables(axis, layout, axis.dims))
        for count in dict.fromkeys((small, 32 if size > 64 else 0, *strided, size - 1)):
            if 1 < count < size:
                yield _last(count, size) if from_end else Kept.first(count)
        # Size 1 is the last resort for two rows with items: the items cannot be doubled with them.
        if size == 2 and layout.plus(axis).has_items_of(len(layout.axes)):
            yield Kept.first(1)
        if size <= 4:  # too short to cut to anything but 1, so it is doubled instead
            yield Kept.of([*range(size)] * 2)

    def _accepted(self, axis: Axis, kept: Kept) -> Probed | None:
        """Returns the state plus `axis` cut to `kept`, or None if the model then stops earlier."""
        state, prober = self.state, self.prober
        base = self._base_for(axis)
        cut = prober.run(state.layout.plus(axis), (*base, kept))
        cut = prober.mended(cut, state.evidence.reach, (*base, kept), len(base))
        if cut.evidence.reach is Reach.UNKNOWN and len(kept) < axis.size:
            # The last indices may not contain the value that ended this run early.
            other = prober.run(cut.layout, (*base, _last(len(kept), axis.size)))
            cut = other if other.evidence.reach is Reach.END else cut
        return cut if cut.evidence.reach >= max(state.evidence.reach, Reach.UNKNOWN) else None

    def _base_for(self, axis: Axis) -> Candidate:
        """Returns the cut to probe `axis` on. Flat axes whose rows are in doubt are whole in it.

        With only their first few items left, a wrong guess about their rows would break nothing.
        """
        layout, base = self.state.layout, list(self.state.base)
        known = [dim for each in layout.axes for dim in each.dims]
        places = [next(table.places) for table in grouping.row_tables(axis, layout, known)]
        repeated = {dim.label for dim in axis.dims if dim.scale * dim.blocks > 1}
        places += [each.target for each in self.dependents if each.path in repeated]
        for number in map(layout.axis_at, places if self.whole_runs else ()):
            if number is not None:
                base[number] = Kept.first(layout.axes[number].size)
        return tuple(base)

    def _with_masks(self, cut: Probed, dims: Group) -> Probed:
        """Adds to the newest axis each mask among `dims` that the model lets it take."""
        for mask in masks_left_out(cut.layout.axes[-1].dims, dims, cut.layout):
            axis = cut.layout.axes[-1]
            for more in dict.fromkeys((mask, *product(mask))):
                wider = grouping.with_dependents(axis.dims + more, axis.dependents)
                tried = self.prober.run(self.state.layout.plus(wider), cut.base)
                if tried.evidence.reach is Reach.END:
                    cut = tried
                    break
        return cut

    def _is_data(self, cut: Probed) -> bool:
        """Whether the newest axis runs along data, and not along an option such as `"mean"`.

        Arrays and sets are always data. A string or a list is data if its length changes the run.
        """
        axis = cut.layout.axes[-1]
        is_set = any(cut.layout.nodes[dim.paths[0]].is_set for dim in axis.dims)
        if is_set or _holds_arrays(axis.dims, cut.layout):
            return True
        has_arrays = any(leaf.is_array for leaf in cut.layout.root.leaves())
        if has_arrays and len(axis.dims) == 1 and axis.size <= LONGEST_OPTION:
            log.debug("%s is taken for an option: it is short", listed(axis.dims))
            return False
        # Compare two cuts, not a cut with the whole: every cut of "mean" takes the `else` branch.
        count = axis.size - 1 if len(cut.base[-1]) < axis.size - 1 else 1
        other = self.prober.run(cut.layout, (*cut.base[:-1], _last(count, axis.size)))
        if other.evidence.behaviour == cut.evidence.behaviour:
            log.debug("%s is taken for an option: its length changes nothing", listed(axis.dims))
            return False
        return True


def _in_own_units(state: Probed, everything: Sequence[Dim]) -> Probed:
    """Stops counting an axis in steps of another size, once a split has parted the two."""
    own = {(dim.label, dim.dim): dim for dim in everything}
    axes, base = list(state.layout.axes), list(state.base)
    for number, axis in enumerate(axes):
        dims = tuple(own.get((dim.label, dim.dim), dim) for dim in axis.dims)
        if dims != axis.dims and len({dim.axis_size for dim in dims}) == 1:
            axes[number] = replace(axis, dims=dims)
            base[number] = axis.dims[0].entries(base[number])
    return replace(state, layout=replace(state.layout, axes=tuple(axes)), base=tuple(base))


def _last(count: int, size: int) -> Kept:
    return Kept.joining([(size - count, size)])


def _holds_arrays(dims: Group, layout: Layout) -> bool:
    return any(leaf.is_array for dim in dims for leaf in layout.nodes[dim.paths[0]].leaves())

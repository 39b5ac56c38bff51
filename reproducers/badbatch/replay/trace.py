"""Watches every operator of a trial, to say where an offending value came from."""

import contextlib
import logging
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from badbatch.batch.array import Array
from badbatch.batch.cut import Cell
from badbatch.batch.nested import tensors_in
from badbatch.batch.tree import Node
from badbatch.cuda import error_texts
from badbatch.guards import faults
from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.guards.watch import Watch
from badbatch.hooks import internals, operators
from badbatch.hooks.observer import Observer, unobserved
from badbatch.hooks.operators import Call
from badbatch.hooks.sites import Site
from badbatch.replay.last_call import LastCall
from badbatch.replay.nan_origins import NanWatcher, Operand
from badbatch.replay.outcome import Link, NanOrigin, TracedViolation
from badbatch.replay.patches import Weights
from badbatch.replay.provenance import Numbering, Recipe, recipe_for, viewed_as
from badbatch.replay.requests import FollowLeaf, ListOperators, NameCall, Trial
from badbatch.replay.slicing.program import Operation
from badbatch.replay.slicing.recording import Recording
from badbatch.replay.work_limit import WorkLimit

log = logging.getLogger(__name__)

MAX_CELLS = 4096
MAX_VALUES = 256
MAX_STEPS = 64  # copies that one value is followed through; each holds a little memory
_HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Origin:
    """What is known of the values in one storage."""

    inputs: frozenset[str] = frozenset()
    recipe: Recipe | None = None
    steps: int = 0  # of the recipe
    precision: str | None = None
    draw: Link | None = None
    nan_origin: NanOrigin | None = None
    chain: tuple[Link, ...] = ()
    is_shifted: bool = False
    from_nothing: bool = False


_UNKNOWN = Origin()


@dataclass(frozen=True)
class RaisedCall:
    """A call that raised."""

    call: Call
    operation: Operation | None  # as it was recorded before, since the device may be dead now
    site: Site
    error: BaseException


class Trace(Observer):
    def __init__(
        self, trial: Trial, watch: Watch, weights: Weights, backward: bool, lets_compile: bool
    ) -> None:
        super().__init__(lets_compile)
        self._trial, self._watch, self._weights, self._backward = trial, watch, weights, backward
        self._is_batching = True  # the batch's containers are being put together
        self._origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
        self._numbering = Numbering()
        self._leaves: list[Node] = []
        self.nans = NanWatcher(watch.site, watch.backward_of, self._first_cell)
        is_listed = trial.question == ListOperators()
        self.recording = Recording(watch.site, weights) if is_listed else None
        self.work_limit = WorkLimit(weights)
        self.last_call = LastCall(trial.question == NameCall())
        self.read: set[str] = set()
        self.work = self.operators = self.elements = 0
        self.refused: RaisedCall | None = None  # the last call that raised

    def add_leaf(self, leaf: Node) -> None:
        self._leaves.append(leaf)
        if isinstance(leaf.value, Tensor) and internals.has_values(leaf.value):
            origin = Origin(frozenset([leaf.path]), self._numbering.add(leaf))
            self._origins[leaf.value.untyped_storage()] = origin
            if self.recording:
                with unobserved():
                    self.recording.add_leaf(leaf.path, leaf.value)

    def end_batching(self) -> None:
        self._is_batching, self.operators = False, 0
        self.read.clear()

    def observe(self, call: Call) -> Any:
        is_operator = isinstance(call.operator, internals.Operator)  # unlike `torch.cond`
        for patch in self._trial.patches if is_operator else ():
            if self._is_batching:
                paths = self.inputs_of([*tensors_in(call.args)])
                patterns = [leaf.pattern for leaf in self._leaves if leaf.path in paths]
                call = patch.while_batching(call, patterns)
            call = patch.before_kernel(call, self._weights)
        operation = None
        if self.recording:
            with operators.paused():
                operation = self.recording.reading(call)
        try:
            result = self._run_noted(call) if is_operator and self.last_call.is_on else call.run()
        except Exception as error:
            if is_operator:
                self.refused = RaisedCall(call, operation, self._watch.site(), error)
            raise
        try:
            with operators.paused():
                self._follow(call, result)
                if self.recording:
                    self.recording.add(operation, result)
        except Exception as error:  # losing the trail of a value must not pass for the user's bug
            if error_texts.kills_context(error):
                raise
            log.debug("cannot follow values through %s: %s", call.operator, faults.describe(error))
        self.work_limit.spend(call, result)
        return result

    def add_launch(self, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        """Notes a kernel that is no operator. Plain PyTorch cannot repeat it, so no listing can."""
        inputs = self.inputs_of(tensors)
        self.read, self.recording = self.read | inputs, None
        self._origins.update({each.untyped_storage(): Origin(inputs) for each in written})

    def traced_access(
        self, violation: Violation, found: BadArgument, indices: Sequence[Tensor]
    ) -> TracedViolation:
        """Traces a kernel's access, whose address was computed from values of `indices`."""
        traced = self._with_source(TracedViolation(violation), found)
        return replace(traced, inputs=self.inputs_of(indices), values=(), run=0)

    def traced(self, violation: Violation, found: BadArgument, call: Call) -> TracedViolation:
        """Returns the violation with all that is known of where its values came from."""
        tensors = [*tensors_in((call.args, call.kwargs))]
        slot = next((number for number, each in enumerate(tensors) if each is found.tensor), 0)
        on_gpu = any(each.is_cuda for each in tensors)
        self.read |= self.inputs_of(tensors)  # the kernel will only be given a repaired copy
        has_table = slot and internals.has_values(tensors[0])
        table = self._weights.get(_address(tensors[0])) if has_table else None
        traced = TracedViolation(
            violation, slot, table=table, operators=self.operators, on_gpu=on_gpu
        )
        return self._with_source(traced, found)

    def copies_in(self, tensor: Tensor) -> dict[str, Tensor]:
        """Marks, in each leaf, the values that stand in the tensor unchanged.

        It leaves out a leaf of which any value has been changed on its way.
        """
        with contextlib.suppress(RuntimeError, IndexError):  # a recipe is a best effort
            if numbers := self._numbers(tensor):
                return self._numbering.copied(numbers(), tensor.detach().cpu())
        return {}

    def _run_noted(self, call: Call) -> Any:
        with self.last_call.noting(call.name, call.named()):
            return call.run()

    def inputs_of(self, tensors: Sequence[Tensor]) -> frozenset[str]:
        readable = filter(internals.has_values, tensors)
        return frozenset().union(*(self._origin(each).inputs for each in readable))

    def _with_source(self, traced: TracedViolation, found: BadArgument) -> TracedViolation:
        violation, tensor, bad = traced.violation, found.tensor, found.bad
        if tensor is None:
            return traced
        origin = self._origin(tensor)
        traced = replace(
            traced,
            shape=tuple(tensor.shape),
            inputs=origin.inputs,
            weight=self._weights.get(_address(tensor)),
            is_shifted=origin.is_shifted,
            precision=origin.precision,
            draw=origin.draw,
            nan_origin=origin.nan_origin,
            chain=origin.chain,
        )
        if bad is None:  # their total offends, and no single value
            return traced
        values = tensor.detach()[bad].unique().tolist()
        traced = replace(
            traced, values=(*values[:-1][:MAX_VALUES], values[-1]), run=_run_up_to(tensor, bad)
        )
        if (source := self._source(tensor, bad)) is None:
            return replace(traced, lookalikes=self._lookalikes(violation.value, origin))
        leaf, places = source
        held = leaf.value[tuple(places[0])].item()
        return replace(
            traced,
            cells=tuple(self._cell(leaf, at) for at in _sample(places.numpy())),
            has_all_cells=len(places) <= MAX_CELLS,
            is_in_item=bool(leaf.within),
            verbatim=held == violation.value or (held != held and values[-1] != values[-1]),
        )

    def _follow(self, call: Call, result: Any) -> None:
        results = [each for each in tensors_in(result) if internals.has_values(each)]
        self.work = hash((self.work, *(each.shape for each in results)))
        if self._backward or self._trial.conditions.trace_nan:  # a model may call `grad` itself
            self._watch.remember_site()
        sources = list(filter(internals.has_values, tensors_in((call.args, call.kwargs))))
        origins = [self._origin(source) for source in sources]
        inputs = frozenset().union(*(origin.inputs for origin in origins))
        self.read |= inputs
        if not isinstance(call.operator, internals.Operator):  # `torch.cond` and the like
            self._origins.update({each.untyped_storage(): Origin(inputs) for each in results})
            return
        if call.operator.is_view and {*map(_address, results)} <= {*map(_address, sources)}:
            return  # a view shares its storage, and so what is known of that
        self.operators += 1
        self.elements += sum(each.numel() for each in results)
        if call.name.endswith("_like") or call.name.startswith("aten.new_"):
            sources, origins, inputs = [], [], frozenset()  # these read only a shape and a type
        steps = 1 + max((origin.steps for origin in origins if origin.recipe), default=MAX_STEPS)
        draw, chain = self._draw(call, origins), self._chain(call, origins)
        shifts = self._is_batching and call.name == "aten.add"
        is_shifted = shifts or any(origin.is_shifted for origin in origins)
        reads_nothing = bool(sources) and not any(source.numel() for source in sources)
        from_nothing = reads_nothing or any(origin.from_nothing for origin in origins)
        for number, tensor in enumerate(results):
            before = self._origins.get(tensor.untyped_storage())  # set if written in place
            recipe = before.recipe if before else None
            if not before and not number and steps <= MAX_STEPS:
                recipe = recipe_for(call, tensor, self._numbers)
            nan_origin = self._nan_origin(call, tensor, sources) or (before or _UNKNOWN).nan_origin
            precision = _precision(tensor, sources, origins)
            self._origins[tensor.untyped_storage()] = Origin(
                *(inputs, recipe, steps, precision, draw, nan_origin, chain, is_shifted),
                from_nothing=from_nothing and tensor.numel() > 0,
            )

    def _draw(self, call: Call, origins: list[Origin]) -> Link | None:
        if torch.Tag.nondeterministic_seeded in call.operator.tags and "attention" not in call.name:
            return Link(call.name, self._watch.site())
        return next((origin.draw for origin in origins if origin.draw), None)

    def _chain(self, call: Call, origins: list[Origin]) -> tuple[Link, ...]:
        """Returns a way from the followed leaf to this call: a NaN's, or else the shortest."""
        asked = self._trial.question
        followed = asked.path if isinstance(asked, FollowLeaf) else None
        if not (fed := [origin for origin in origins if followed in origin.inputs]):
            return ()
        nearest = min(fed, key=lambda origin: (origin.nan_origin is None, len(origin.chain)))
        return (*nearest.chain, Link(call.name, self._watch.site()))

    def _nan_origin(self, call: Call, result: Tensor, sources: list[Tensor]) -> NanOrigin | None:
        if not self._trial.conditions.trace_nan or internals.is_recording_graph():
            return None
        operands = [
            Operand(each, x.inputs, x.nan_origin, self._weights.get(_address(each)), x.from_nothing)
            for each, x in zip(sources, map(self._origin, sources), strict=True)
        ]
        return self.nans.origin_of(call, result, operands)

    def _origin(self, tensor: Tensor) -> Origin:
        return self._origins.get(tensor.untyped_storage(), _UNKNOWN)

    def _numbers(self, tensor: Tensor) -> Recipe | None:
        recipe = self._origin(tensor).recipe if internals.has_values(tensor) else None
        return recipe and viewed_as(tensor, recipe)

    def _source(self, tensor: Tensor, bad: Tensor) -> tuple[Node, Tensor] | None:
        """Returns the leaf that the marked values come from, and their coordinates in it."""
        # A recipe is a best effort: a view of another dtype, for one, does not fit it.
        with contextlib.suppress(RuntimeError, IndexError):
            if numbers := self._numbers(tensor):
                return self._numbering.locate(numbers()[bad.cpu()])
        return None

    def _first_cell(self, tensor: Tensor, bad: Tensor) -> Cell | None:
        source = self._source(tensor, bad)
        return source and self._cell(source[0], source[1][0].tolist())

    def _lookalikes(self, value: float, origin: Origin) -> tuple[Cell, ...]:
        """Returns the cells that equal `value`, in the leaves that could have fed it."""
        cells: list[Cell] = []
        for leaf in self._leaves:
            could_feed = leaf.path in origin.inputs or not origin.inputs
            values = leaf.numbers() if could_feed and len(cells) < MAX_CELLS else None
            if values is not None and values.dtype.kind != "b":
                places = np.argwhere(values == value)[:MAX_CELLS].tolist()
                cells += (self._cell(leaf, at) for at in places)
        return tuple(cells)

    def _cell(self, leaf: Node, at: list[int]) -> Cell:
        return leaf.path, self._trial.plan.original(leaf, tuple(at))


def _sample(places: Array) -> list[list[int]]:
    """Returns the first places, and one more for each index of each dimension that they miss."""
    chosen = set(range(min(len(places), MAX_CELLS)))
    for indices in places.T if len(places) > MAX_CELLS else ():
        chosen.update(np.unique(indices, return_index=True)[1][:MAX_CELLS].tolist())
    sample: list[list[int]] = places[sorted(chosen)].tolist()
    return sample


def _run_up_to(tensor: Tensor, bad: Tensor) -> int:
    """Returns the length of the line that counts up by one to the first marked value, or 0."""
    if tensor.is_floating_point() or not tensor.dim():
        return 0
    at: Any = np.unravel_index(int(bad.flatten().byte().argmax()), tensor.shape)
    lines = (tensor[(*at[:dim], slice(at[dim] + 1), *at[dim + 1 :])] for dim in range(len(at)))
    return max((len(line) for line in lines if (line.diff() == 1).all()), default=0)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _precision(result: Tensor, sources: list[Tensor], origins: list[Origin]) -> str | None:
    if result.is_floating_point() or result.dtype is torch.bool:
        return None
    halves = (str(x.dtype).removeprefix("torch.") for x in sources[:1] if x.dtype in _HALVES)
    return next(halves, None) or next((x.precision for x in origins if x.precision), None)

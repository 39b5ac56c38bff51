"""Watches every operator of a trial, to say where an offending value came from."""

import contextlib
import logging
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from badbatch import cuda_errors
from badbatch.axes.cut import Cell, Plan
from badbatch.axes.tree import Node
from badbatch.guards import faults
from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.guards.watch import Watch
from badbatch.hooks import internals, operators
from badbatch.hooks.observer import Observer
from badbatch.hooks.operators import Call
from badbatch.replay.outcome import NanOrigin, TracedViolation
from badbatch.replay.provenance import Numbering, Recipe, recipe_for, viewed_as
from badbatch.sites import Site
from badbatch.trees import tensors_in

log = logging.getLogger(__name__)

MAX_CELLS = 4096
MAX_VALUES = 256
MAX_STEPS = 64  # copies that one value is followed through; each holds a little memory
_CASTS = ("aten._to_copy", "aten.to")
_HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Origin:
    """What is known of the values in one storage."""

    inputs: frozenset[str] = frozenset()
    recipe: Recipe | None = None
    steps: int = 0
    precision: str | None = None
    nan_origin: NanOrigin | None = None


_UNKNOWN = Origin()


class Trace(Observer):
    def __init__(
        self,
        plan: Plan,
        watch: Watch,
        weights: Mapping[int, str],
        trace_nan: bool,
        backward: bool,
        lets_compile: bool,
    ) -> None:
        """`weights` names the model's tensors by the address of their storage."""
        super().__init__(lets_compile)
        self._plan, self._watch, self._weights = plan, watch, weights
        self._trace_nan, self._backward = trace_nan, backward
        self._origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
        self._numbering = Numbering()
        self._leaves: list[Node] = []
        self.read: set[str] = set()
        self.work = 0
        self.last_nan_origin: NanOrigin | None = None
        self.refused: tuple[Call, Site, BaseException] | None = None  # the last call that raised

    def add_leaf(self, leaf: Node) -> None:
        self._leaves.append(leaf)
        if isinstance(leaf.value, Tensor) and internals.has_values(leaf.value):
            origin = Origin(frozenset([leaf.path]), self._numbering.add(leaf))
            self._origins[leaf.value.untyped_storage()] = origin

    def observe(self, call: Call) -> Any:
        try:
            result = call.run()
        except Exception as error:
            if isinstance(call.operator, internals.Operator):
                self.refused = call, self._watch.site(), error
            raise
        try:
            with operators.paused():
                self._follow(call, result)
        except Exception as error:  # losing the trail of a value must not pass for the user's bug
            if cuda_errors.kills_context(error):
                raise
            log.debug("cannot follow values through %s: %s", call.operator, faults.describe(error))
        return result

    def traced(self, violation: Violation, found: BadArgument) -> TracedViolation:
        tensor, bad = found.tensor, found.bad
        if tensor is None or bad is None:
            return TracedViolation(violation)
        origin = self._origin(tensor)
        traced = TracedViolation(
            violation,
            tuple(tensor.shape),
            tuple(tensor.detach()[bad].unique()[:MAX_VALUES].tolist()),
            tuple(tuple(x.unique()[:MAX_CELLS].tolist()) for x in bad.nonzero().T),
            origin.inputs,
            weight=self._weights.get(_address(tensor)),
            precision=origin.precision,
            nan_origin=origin.nan_origin,
        )
        if not (found := self._source(tensor, bad) or self._search(violation.value, origin)):
            return traced
        leaf, places = found
        cells = [self._cell(leaf, at) for at in places[:MAX_CELLS].tolist()]
        spread = {}
        for dim in range(places.shape[1]):
            kept = self._plan.kept.get((leaf.path, dim))
            indices = places[:, dim].unique().tolist()[:MAX_CELLS]
            spread[leaf.path, dim] = tuple(kept[i] for i in indices) if kept else tuple(indices)
        held = torch.as_tensor(leaf.value)[tuple(places[0])].item()
        verbatim = held == violation.value or (held != held and violation.value != violation.value)
        return replace(traced, cells=tuple(cells), spread=spread, verbatim=verbatim)

    def _follow(self, call: Call, result: Any) -> None:
        results = [each for each in tensors_in(result) if internals.has_values(each)]
        self.work = hash((self.work, *(each.shape for each in results)))
        if self._backward:
            self._watch.remember_site()
        sources = list(filter(internals.has_values, tensors_in((call.args, call.kwargs))))
        origins = [self._origin(source) for source in sources]
        inputs = frozenset().union(*(origin.inputs for origin in origins))
        self.read |= inputs
        if not isinstance(call.operator, internals.Operator):  # `torch.cond` and the like
            self._origins.update({each.untyped_storage(): Origin(inputs) for each in results})
            return
        # In inference mode, `reshape` and `to` come whole, and may copy.
        if call.operator.is_view and {*map(_address, results)} <= {*map(_address, sources)}:
            return
        steps = 1 + max((origin.steps for origin in origins if origin.recipe), default=MAX_STEPS)
        trace_nan = self._trace_nan and not internals.is_recording_graph()
        for number, tensor in enumerate(results):
            before = self._origins.get(tensor.untyped_storage())  # set if written in place
            recipe = before.recipe if before else None
            if not before and not number and steps <= MAX_STEPS:
                recipe = recipe_for(call, tensor, self._numbers)
            nan_origin = self._birth(call, tensor, sources, inputs) if trace_nan else None
            self._origins[tensor.untyped_storage()] = Origin(
                inputs,
                recipe,
                steps,
                _precision(tensor, sources, origins),
                nan_origin or (before.nan_origin if before else None),
            )

    def _birth(
        self, call: Call, result: Tensor, sources: list[Tensor], inputs: frozenset[str]
    ) -> NanOrigin | None:
        if not result.is_floating_point():
            # NaN lives on in an integer only through a cast.
            carriers = [x for x in sources if call.name in _CASTS or not x.is_floating_point()]
            carried = (self._origin(x).nan_origin or self._held(call, x, result) for x in carriers)
            return next(filter(None, carried), None)
        if "empty" in call.name or result.element_size() < 2 or bool(result.isfinite().all()):
            return None
        what, bad = _non_finite(result)
        known = [
            self._origin(source).nan_origin or self._held(call, source, result)
            for source in sources
            if source.is_floating_point() and not bool(source.isfinite().all())
        ]
        nan_origins = [nan_origin for nan_origin in known if nan_origin]
        if inherited := next(
            (nan_origin for nan_origin in nan_origins if nan_origin.what == what), None
        ):
            return inherited
        return self._born(what, call, bad, inputs, after=next(iter(nan_origins), None))

    def _held(self, call: Call, source: Tensor, result: Tensor) -> NanOrigin | None:
        """The birth of a NaN that no operator made, since a weight or the batch held it."""
        if not source.is_floating_point() or source is result or bool(source.isfinite().all()):
            return None
        what, bad = _non_finite(source)
        nan_origin = self._born(what, call, bad, self._origin(source).inputs)
        found = self._source(source, bad)
        weight = self._weights.get(_address(source))
        return replace(
            nan_origin, weight=weight, cell=found and self._cell(found[0], found[1][0].tolist())
        )

    def _born(
        self,
        what: str,
        call: Call,
        bad: Tensor,
        inputs: frozenset[str],
        after: NanOrigin | None = None,
    ) -> NanOrigin:
        at = np.unravel_index(int(bad.flatten().byte().argmax()), bad.shape)
        site, place = self._watch.site(), tuple(map(int, at))
        nan_origin = NanOrigin(what, call.name, site, tuple(bad.shape), place, inputs, after=after)
        if what == "NaN" or not (self.last_nan_origin and self.last_nan_origin.what == "NaN"):
            self.last_nan_origin = nan_origin
        return nan_origin

    def _origin(self, tensor: Tensor) -> Origin:
        return self._origins.get(tensor.untyped_storage(), _UNKNOWN)

    def _numbers(self, tensor: Tensor) -> Recipe | None:
        recipe = self._origin(tensor).recipe if internals.has_values(tensor) else None
        return recipe and viewed_as(tensor, recipe)

    def _source(self, tensor: Tensor, bad: Tensor) -> tuple[Node, Tensor] | None:
        # A recipe is a best effort: a view of another dtype, for one, does not fit it.
        with contextlib.suppress(RuntimeError, IndexError):
            if numbers := self._numbers(tensor):
                return self._numbering.locate(numbers()[bad.cpu()])
        return None

    def _search(self, value: float, origin: Origin) -> tuple[Node, Tensor] | None:
        """Where the trail is lost, the value may still stand in a leaf that could have fed it."""
        for leaf in self._leaves:
            fed = leaf.path in origin.inputs or not (
                origin.inputs or isinstance(leaf.value, Tensor)
            )
            values = leaf.numbers() if fed and leaf.shape else None
            if values is not None and values.dtype.kind in "iu" and (values == value).any():
                return leaf, torch.from_numpy(np.argwhere(values == value))
        return None

    def _cell(self, leaf: Node, at: list[int]) -> Cell:
        return leaf.path, self._plan.original(leaf, tuple(at))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _non_finite(tensor: Tensor) -> tuple[str, Tensor]:
    nans = tensor.isnan()
    return ("NaN", nans) if nans.any() else ("infinity", tensor.isinf())


def _precision(result: Tensor, sources: list[Tensor], origins: list[Origin]) -> str | None:
    if result.is_floating_point() or result.dtype is torch.bool:
        return None
    halves = (str(x.dtype).removeprefix("torch.") for x in sources[:1] if x.dtype in _HALVES)
    return next(halves, None) or next((x.precision for x in origins if x.precision), None)

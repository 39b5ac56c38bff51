"""Finds the operator that first made a NaN or an infinity, as a trace goes along."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from badbatch.batch.cut import Cell
from badbatch.hooks.operators import Call
from badbatch.hooks.sites import Site
from badbatch.replay.outcome import Misalignment, NanOrigin

_CASTS = ("aten._to_copy", "aten.to")
_CTC = "aten._ctc_loss"


@dataclass(frozen=True)
class Operand:
    """A tensor that a call read, and what the trace knows of it."""

    tensor: Tensor
    inputs: frozenset[str]
    nan_origin: NanOrigin | None
    weight: str | None
    from_nothing: bool  # it descends from a reduction of an empty tensor


@dataclass
class NanWatcher:
    site: Callable[[], Site]  # of the running operator
    backward_of: Callable[[], str | None]
    first_cell: Callable[[Tensor, Tensor], Cell | None]  # of the batch, for some values of a tensor
    latest: NanOrigin | None = None  # a NaN outranks a later infinity
    _count: int = 0

    def origin_of(self, call: Call, result: Tensor, operands: list[Operand]) -> NanOrigin | None:
        """Returns where the NaN or infinity in a call's result comes from, if it holds one."""
        if not result.is_floating_point():
            # A NaN lives on in an integer only through a cast.
            carriers = (
                x for x in operands if call.name in _CASTS or not x.tensor.is_floating_point()
            )
            carried = (x.nan_origin or self._held(call, x, result) for x in carriers)
            return next(filter(None, carried), None)
        is_scratch = "empty" in call.name or (call.name == _CTC and result.ndim > 1)
        if is_scratch or result.element_size() < 2 or _is_finite(result):
            return None
        what, bad = _non_finite(result)
        known = (
            x.nan_origin or self._held(call, x, result)
            for x in operands
            if not _is_finite(x.tensor)
        )
        earlier = sorted(filter(None, known), key=lambda each: each.number)
        if inherited := next((each for each in earlier if each.what == what), None):
            return inherited
        inputs = frozenset().union(*(each.inputs for each in operands))
        origin = replace(
            self._made(what, call, bad, inputs),
            after=next(iter(earlier), None),
            backward_of=self.backward_of(),
            from_nothing=any(x.from_nothing or not x.tensor.numel() for x in operands),
            misalignment=_misalignment(call, bad) if call.name == _CTC else None,
        )
        return self._noted(origin)

    def _held(self, call: Call, operand: Operand, result: Tensor) -> NanOrigin | None:
        """Returns the origin of a NaN that no operator made, as a weight or the batch held it."""
        if operand.tensor is result or _is_finite(operand.tensor):
            return None
        what, bad = _non_finite(operand.tensor)
        origin = self._made(what, call, bad, operand.inputs)
        cell = self.first_cell(operand.tensor, bad)
        place = operand.weight or (cell[0] if cell else origin.place)
        return self._noted(replace(origin, place=place, weight=operand.weight, cell=cell))

    def _made(self, what: str, call: Call, bad: Tensor, inputs: frozenset[str]) -> NanOrigin:
        at = tuple(map(int, np.unravel_index(int(bad.flatten().byte().argmax()), bad.shape)))
        op, site, self._count = call.name, self.site(), self._count + 1
        return NanOrigin(what, (op, site), op, site, tuple(bad.shape), at, inputs, self._count)

    def _noted(self, origin: NanOrigin) -> NanOrigin:
        if origin.what == "NaN" or not (self.latest and self.latest.what == "NaN"):
            self.latest = origin
        return origin


def _misalignment(call: Call, bad: Tensor) -> Misalignment | None:
    """Returns the lengths of the first row whose loss is `bad`, if they are the reason."""
    named, row = call.named(), int(bad.byte().argmax())
    frames, counts = (
        torch.as_tensor(named[x]).tolist() for x in ("input_lengths", "target_lengths")
    )
    targets = named["targets"]
    labels = (targets[row] if targets.ndim == 2 else targets[sum(counts[:row]) :])[: counts[row]]
    needed = counts[row] + int((labels.diff() == 0).sum())
    return Misalignment(row, counts[row], needed, frames[row]) if needed > frames[row] else None


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or bool(tensor.isfinite().all())


def _non_finite(tensor: Tensor) -> tuple[str, Tensor]:
    nans = tensor.isnan()
    return ("NaN", nans) if nans.any() else ("infinity", tensor.isinf())

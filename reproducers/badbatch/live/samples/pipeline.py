"""Loads a sample again, to find the call of torch after which its values are out of range."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from badbatch.batch.nested import tensors_in
from badbatch.batch.tree import parse
from badbatch.guards.violation import number
from badbatch.hooks.sites import line_in, stack
from badbatch.integrations.offers import LoadedBatch

MAX_LOADS = 8  # an augmentation may spoil only some of its draws
MAX_CALLS = 2000


@dataclass(frozen=True)
class _Made:
    """The call that has made a tensor, with the range that each had at that time."""

    name: str
    line: str | None
    span: tuple[float, float]
    sources: tuple["_Made", ...] = ()


def maker_of(loaded: LoadedBatch, index: Any, path: str, valid: tuple[float, float]) -> str | None:
    """Returns None if the stored values are at fault, or if the fault does not show again."""
    for _ in range(MAX_LOADS):
        with _Lineage() as lineage:
            single = loaded.collate([loaded.dataset[index]])
        leaves = (x.value for x in parse({"batch": single}).leaves() if x.path == path)
        made = next((lineage.of(each) for each in leaves if torch.is_tensor(each)), None)
        if made is None or _is_outside(made.span, valid):
            return made and _first_outside(made, valid)
    return None


def _first_outside(made: _Made, valid: tuple[float, float]) -> str | None:
    while earlier := next((x for x in made.sources if _is_outside(x.span, valid)), None):
        made = earlier
    if not (made.sources and made.line):
        return None
    low, high = made.sources[0].span
    worst = made.span[1] if made.span[1] > valid[1] else made.span[0]
    before = f"the values run from {low:.4g} to {high:.4g}"
    return f"{before}, and {made.name} at {made.line} makes {number(float(f'{worst:.4g}'))}"


def _is_outside(span: tuple[float, float], valid: tuple[float, float]) -> bool:
    return not (valid[0] - 0.5 < span[0] and span[1] < valid[1] + 0.5)  # rounding may follow


@dataclass(eq=False)
class _Lineage(TorchFunctionMode):
    _made: dict[int, tuple[torch.Tensor, _Made]] = field(default_factory=dict)  # by id

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "a call").strip("_"), kwargs or {}
        # What a view shows was there before, and an index is no source of values.
        given = [] if name in ("getitem", "select", "narrow") else [*tensors_in((args, kwargs))]
        inherited = self._made.get(id(args[0])) if args and not given else None
        sources = tuple(filter(None, map(self.of, given))) if len(self._made) < MAX_CALLS else ()
        result = func(*args, **kwargs)
        for tensor in tensors_in(args[0] if name == "setitem" else result):
            if span := _span(tensor):
                line = line_in(stack())
                earlier = (inherited[1],) if inherited else sources
                self._made[id(tensor)] = tensor, _Made(name, line, span, earlier)
        return result

    def of(self, tensor: torch.Tensor) -> _Made | None:
        if id(tensor) in self._made:
            return self._made[id(tensor)][1]
        return _Made("", None, span) if (span := _span(tensor)) else None


def _span(tensor: torch.Tensor) -> tuple[float, float] | None:
    if not tensor.numel() or tensor.is_complex() or tensor.layout is not torch.strided:
        return None
    low, high = tensor.detach().double().aminmax()
    return low.item(), high.item()

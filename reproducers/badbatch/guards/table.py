"""The table of rules, and the words that a rule is written in."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

Version = tuple[int, int]


@dataclass(frozen=True)
class Breach:
    """What a rule returns when its precondition does not hold."""

    kind: str
    valid: tuple[float, float]  # both ends included
    tensor: Tensor | None = None  # the argument whose values offend; None for a size
    bad: Tensor | None = None  # which of them, in its shape
    repaired: Tensor | None = None  # what the operator can run on instead
    name: str = ""  # for a size or a total: what it is, as in "the batch size"
    value: float = 0  # and how large
    cuda_text: str = ""  # where it is not the rule's first text


Check = TypeVar("Check", bound=Callable[..., Breach | None])


@dataclass(frozen=True)
class Rule:
    operators: tuple[str, ...]  # aten names; all overloads and in-place forms share the rule
    check: Callable[..., Breach | None]
    cuda_texts: tuple[str, ...]  # today's first; none where CUDA checks nothing
    until: Version | None  # the first release without this limit

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.check).parameters)


RULES: list[Rule] = []


def rule(
    *operators: str, cuda: tuple[str, ...] = (), until: Version | None = None
) -> Callable[[Check], Check]:
    """Adds a check to the table. It names the arguments that it needs as the schema does."""

    def register(check: Check) -> Check:
        RULES.append(Rule(operators, check, cuda, until))
        return check

    return register


def values_in(
    tensor: Tensor, low: float, high: float, kind: str, exempt: int | None = None
) -> Breach | None:
    """NaN lies in no range. A healthy tensor costs one kernel and one wait for the device."""
    if not tensor.numel():
        return None
    checked = tensor.detach() if exempt is None else tensor.masked_fill(tensor == exempt, 0)
    least, most = torch.stack(torch.aminmax(checked)).tolist()
    if low <= least and most <= high:
        return None
    wide = checked if checked.is_floating_point() else checked.long()  # 300 is no uint8
    bad = ~((wide >= low) & (wide <= high))
    if exempt is not None:
        bad &= tensor != exempt
    if not bad.any():
        return None
    nearest = wide.nan_to_num().clamp(low, high if math.isfinite(high) else None)
    repaired = torch.where(bad, nearest.to(tensor.dtype), tensor) if low <= high else None
    return Breach(kind, (low, high), tensor, bad, repaired)


def indices_in(index: Tensor, size: int, negative: bool = False) -> Breach | None:
    """With `negative`, an index may count from the end."""
    if index.is_floating_point():
        return None  # the operator has its own word on that
    return values_in(index, -size if negative else 0, size - 1, "index_out_of_range")


def size_in(name: str, size: int, low: int, high: float, kind: str) -> Breach | None:
    return None if low <= size <= high else Breach(kind, (low, high), name=name, value=size)

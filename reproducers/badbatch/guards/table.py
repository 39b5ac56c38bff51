"""The table of rules, and the helpers that rules are written with."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Container, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from badbatch.contract.failure import Kind
from badbatch.cuda import error_texts
from badbatch.cuda.log import Version

INT_MAX = 2**31 - 1  # also the most blocks on a grid's x side
GRID_SIDE = 65535  # the most blocks on its y and z sides

# CUDA 13 reports a grid that does not fit as an invalid argument.
BAD_LAUNCH = (error_texts.BAD_CONFIGURATION, f"CUDA error: {error_texts.BAD_ARGUMENT}")
BAD_THC_LAUNCH = f"cuda runtime error (9) : {error_texts.BAD_CONFIGURATION}"
EMPTY_ASSERT = "Assertion `` failed"


@dataclass(frozen=True)
class BadArgument:
    """What a rule returns when its precondition does not hold."""

    kind: Kind
    valid: tuple[float, float]  # both ends included
    tensor: Tensor | None = None  # the argument whose values offend; None for a size
    bad: Tensor | None = None  # which of them, in its shape
    repaired: Tensor | None = None  # what the operator can run on instead
    name: str = ""  # for a size or a total: what it is, as in "the batch size"
    value: float = 0  # and how large
    cuda_text: str = ""  # where it is not the rule's first text
    doubtful: bool = False  # where the rule is certain, but not for these arguments
    multiple_of: int = 0  # where that is the fault; `valid` then holds the multiple below
    is_unread: bool = False  # no value has been read, so none need be bad; see `range_of`
    among: Tensor | None = None  # for an unread one: marks the values that count


Check = TypeVar("Check", bound=Callable[..., BadArgument | None])


@dataclass(frozen=True)
class Rule:
    operators: tuple[str, ...]  # as `internals.overloads` takes them; or "module:function"
    check: Callable[..., BadArgument | None]
    cuda_texts: tuple[str, ...]  # today's first; none where CUDA checks nothing
    until: Version | None  # the first release not known to have this limit
    files: tuple[str, ...] = ()  # of the kernels, as a log names them
    reached_by: tuple[str, ...] = ()  # the layers and functions that a user would know
    needs_log: bool = False  # too costly or too bold to apply unless a log shows its text
    doubtful: bool = False  # some releases that it applies to may accept the call
    takes_sparse: bool = False  # the check is also given a sparse COO tensor
    reads_values: bool = True

    @property
    def name(self) -> str:
        return self.check.__name__

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.check).parameters)

    @property
    def precondition(self) -> str:
        """The precondition in words, which is the first paragraph of the check's docstring."""
        return " ".join((inspect.getdoc(self.check) or "").split("\n\n")[0].split())


RULES: list[Rule] = []


def rule(
    *operators: str,
    cuda: tuple[str, ...] = (),
    files: tuple[str, ...] = (),
    via: tuple[str, ...] = (),
    until: Version | None = None,
    needs_log: bool = False,
    doubtful: bool = False,
    takes_sparse: bool = False,
    reads_values: bool = True,
) -> Callable[[Check], Check]:
    """Adds a check to the table. It names the arguments that it needs as the schema does."""

    def register(check: Check) -> Check:
        flags = needs_log, doubtful, takes_sparse, reads_values
        RULES.append(Rule(operators, check, cuda, until, files, via, *flags))
        return check

    return register


size_rule = functools.partial(rule, reads_values=False)
"""Adds a check that looks only at sizes and settings, and calls no operator. It costs far less."""


def values_in(
    tensor: Tensor, low: float, high: float, kind: Kind, among: Tensor | None = None
) -> BadArgument | None:
    """Checks that each value lies from `low` to `high`, or each that `among` marks."""
    if not tensor.numel():
        return None
    values = tensor.detach()
    least, most = extremes(values, among).tolist()
    if low <= least and most <= high:
        return None
    wide = values if values.is_floating_point() else values.long()  # 300 is no uint8
    bad = ~((wide >= low) & (wide <= high))
    if among is not None:
        bad &= among
    if not bad.any():
        return None
    nearest = wide.nan_to_num().clamp(low, high if math.isfinite(high) else None)
    repaired = torch.where(bad, nearest.to(tensor.dtype), tensor) if low <= high else None
    return BadArgument(kind, (low, high), tensor, bad, repaired)


def extremes(values: Tensor, among: Tensor | None = None) -> Tensor:
    """Returns the least and the greatest value, on their device. A NaN makes both NaN."""
    return torch.stack(torch.aminmax(distinct(values) if among is None else values.where(among, 0)))


IGNORED = -100  # the label that a loss skips by default

RangeKey = tuple[int, float, float]  # a tensor's id, and the ends of a range
_TAKEN = ContextVar[Container[RangeKey] | None]("taken", default=None)


def range_of(
    tensor: Tensor, low: float, high: float, kind: Kind, among: Tensor | None = None
) -> BadArgument | None:
    """As `values_in`, but within `leaving_unread` it returns the range, and reads no value.

    So a rule may use it only if nothing else that it does depends on the values.
    """
    if (taken := _TAKEN.get()) is None or not tensor.numel() or low > high:
        return values_in(tensor, low, high, kind, among)
    unread = BadArgument(kind, (low, high), tensor, is_unread=True, among=among)
    return None if (id(tensor), low, high) in taken else unread


@contextlib.contextmanager
def leaving_unread(taken: Container[RangeKey]) -> Iterator[None]:
    """Has `range_of` return each range without reading the values.

    The ranges in `taken` count as holding, so that a rule goes on to its next one.
    """
    token = _TAKEN.set(taken)
    try:
        yield
    finally:
        _TAKEN.reset(token)


def indices_in(index: Tensor, size: int, negative: bool = False) -> BadArgument | None:
    """Checks that each index is below `size`. With `negative`, it may count from the end."""
    if index.dtype not in (torch.int64, torch.int32):
        return None  # the operator refuses any other type itself
    return range_of(index, -size if negative else 0, size - 1, Kind.INDEX_OUT_OF_RANGE)


def ascending(offsets: Tensor, most: int) -> BadArgument | None:
    """Checks that offsets lie from 0 to `most`, and that none is less than the one before it."""
    if found := values_in(offsets, 0, most, Kind.OFFSET_OUT_OF_RANGE):
        assert found.bad is not None
        return replace(found, repaired=offsets.masked_fill(found.bad, 0).cummax(-1).values)
    highest = offsets.cummax(-1).values if offsets.numel() else offsets
    if not (bad := offsets < highest).any():
        return None
    return BadArgument(
        Kind.OFFSET_OUT_OF_RANGE, (int(highest[bad][0]), most), offsets, bad, highest
    )


def multiples(offsets: Tensor, step: int, but_last: bool = False) -> BadArgument | None:
    """Checks that each offset is a multiple of `step`."""
    excess = offsets % step
    if but_last:
        excess[-1:] = 0
    if not (bad := excess != 0).any():
        return None
    below = offsets - excess
    first = int(below[bad][0])
    return BadArgument(
        Kind.OFFSET_OUT_OF_RANGE, (first, first), offsets, bad, below, multiple_of=step
    )


def size_in(name: str, size: int, low: int, high: float, kind: Kind) -> BadArgument | None:
    return None if low <= size <= high else BadArgument(kind, (low, high), name=name, value=size)


def fits_grid(name: str, size: int, most: int = GRID_SIDE) -> BadArgument | None:
    return size_in(name, size, 0, most, Kind.LAUNCH_LIMIT)


def fits_int32(name: str, size: int, most: int = INT_MAX) -> BadArgument | None:
    return size_in(name, size, 0, most, Kind.SIZE_LIMIT)


def planes_fit_grid(tensor: Tensor, spatial: int) -> BadArgument | None:
    """Checks a kernel that has a block for each row and channel. The rows may be absent."""
    *batch, channels = tensor.shape[:-spatial]
    return fits_grid("the batch size", math.prod(batch)) or fits_grid("the channel count", channels)


def saying(text: str, found: BadArgument | None) -> BadArgument | None:
    """Sets the text that CUDA prints, for a call whose kernel has another than the rule's first."""
    return found and replace(found, cuda_text=text)


def doubting(found: BadArgument | None, doubtful: bool) -> BadArgument | None:
    """Puts a finding in doubt, where only some of the operator's kernels would refuse the call."""
    return found and replace(found, doubtful=doubtful)


def distinct(tensor: Tensor) -> Tensor:
    """Undoes `expand`, which can make an index thousands of times larger than its values."""
    strides = tensor.stride()
    return tensor if all(strides) else tensor[tuple(slice(None if s else 1) for s in strides)]

"""Runs a step in plain PyTorch, which is all that the judge believes."""

import re
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.accuracy.subject import TARGETS, Batch, Subject, keywords


@dataclass(frozen=True)
class Site:
    module: str
    """The path of the innermost layer on the stack; "" for the root or the loss."""
    lines: frozenset[str]
    """Every frame of the stack, as `file.py:31`."""


@dataclass(frozen=True)
class Error:
    site: Site
    message: str

    def is_like(self, other: "Error | None") -> bool:
        """Whether both come from one layer, with the same words around their numbers."""
        if other is None or other.site.module != self.site.module:
            return False
        return re.sub(r"-?\d+", "", self.message) == re.sub(r"-?\d+", "", other.message)


@dataclass(frozen=True)
class Call:
    operator: str
    site: Site
    tensors: tuple[Tensor, ...]


@dataclass(frozen=True)
class Trace:
    raising: Call | None
    first_nan: Call | None
    """The first operator that makes a NaN from arguments that hold none."""
    infinity_makers: frozenset[str]
    """The operators that made an infinity before that."""


def run(subject: Subject, batch: Batch) -> Error | None:
    torch.manual_seed(0)
    # A NaN would stay in the running statistics of a batch norm.
    buffers = [(each, each.clone()) for each in subject.model.buffers()]
    try:
        output = subject.model(**keywords(batch))
        if subject.loss_fn is not None:
            subject.loss_fn(output, batch[TARGETS].clone())
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        return Error(_site(subject.model, frames), str(error))
    finally:
        for buffer, before in buffers:
            buffer.data = before
    return None


def trace(subject: Subject, batch: Batch) -> Trace:
    with _Watcher(subject.model) as watcher:
        run(subject, batch)
    return Trace(watcher.raising, watcher.first_nan, frozenset(watcher.infinity_makers))


def _site(model: nn.Module, outermost_first: Iterable[tuple[FrameType, int]]) -> Site:
    frames = list(outermost_first)
    paths = {id(module): path for path, module in model.named_modules()}
    stack = [paths.get(id(frame.f_locals.get("self"))) for frame, _ in frames]
    lines = frozenset(f"{Path(frame.f_code.co_filename).name}:{line}" for frame, line in frames)
    return Site(next((path for path in reversed(stack) if path is not None), ""), lines)


class _Watcher(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.raising: Call | None = None
        self.first_nan: Call | None = None
        self.infinity_makers: set[str] = set()

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Read first, since the operator may write into its argument.
        had_nan, had_infinity = _holds(torch.isnan, args), _holds(torch.isinf, args)
        try:
            result = func(*args, **kwargs or {})
        except Exception:
            self.raising = self._call(func, args)
            raise
        if self.first_nan is None and "empty" not in func.__name__:  # fresh memory holds anything
            if not had_nan and _holds(torch.isnan, [result]):
                self.first_nan = self._call(func, args)
            elif not had_infinity and _holds(torch.isinf, [result]):
                self.infinity_makers.add(self._call(func, args).operator)
        return result

    def _call(self, func: Any, args: Any) -> Call:
        frames = reversed(list(traceback.walk_stack(sys._getframe())))
        return Call(func.__name__.partition(".")[0], _site(self.model, frames), _tensors(args))


def _holds(test: Callable[[Tensor], Tensor], values: Iterable[Any]) -> bool:
    return any(test(each).any() for each in _tensors(values))


def _tensors(values: Iterable[Any]) -> tuple[Tensor, ...]:
    flat = (x for each in values for x in (each if isinstance(each, list | tuple) else [each]))
    return tuple(each for each in flat if isinstance(each, Tensor))

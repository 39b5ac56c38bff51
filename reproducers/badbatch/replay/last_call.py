"""Describes the arguments of each call before it runs, since a fault leaves them unreadable."""

import contextlib
import sys
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from badbatch.guards.violation import number
from badbatch.hooks import internals, operators
from badbatch.hooks.sites import place_of

MAX_READ = 1 << 20  # elements; of a larger tensor only the shape is given
MAX_ARGUMENTS = 8


@dataclass
class LastCall:
    is_on: bool
    _raised: list[tuple[BaseException, str]] = field(default_factory=list)
    _entered: dict[FrameType, str] = field(default_factory=dict)

    @contextlib.contextmanager
    def noting(self, name: str, arguments: Mapping[str, Any]) -> Iterator[None]:
        """Wraps the call of an operator or a kernel."""
        text = described(name, arguments) if self.is_on else ""
        try:
            yield
        except Exception as error:
            self._raised.append((error, text))
            raise

    @contextlib.contextmanager
    def watching_functions(self) -> Iterator[None]:
        """An extension's function is no operator, so the Python function around it is noted."""
        if not self.is_on:
            yield
            return
        before = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(before if callable(before) else None)  # cProfile's cannot be put back

    def behind(self, error: BaseException) -> str | None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        texts = [text for raised, text in self._raised if raised is error]
        texts += filter(None, map(self._entered.get, reversed(frames)))
        return next(filter(None, texts), None)

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        is_theirs = event == "call" and place_of([(frame.f_code.co_filename, 0)])
        if is_theirs and any(map(torch.is_tensor, frame.f_locals.values())):
            self._entered[frame] = described(frame.f_code.co_name, frame.f_locals)


def described(name: str, arguments: Mapping[str, Any]) -> str:
    """Such as "lookup(ids: int64 [1, 2] from 0 to 7, rows=4)"."""
    shown = [
        f"{key}: {_tensor(value)}" if torch.is_tensor(value) else f"{key}={value}"
        for key, value in arguments.items()
        if torch.is_tensor(value) or type(value) is int
    ]
    if len(shown) > MAX_ARGUMENTS:
        shown[MAX_ARGUMENTS:] = ["..."]
    return f"{name}({', '.join(shown)})"


def _tensor(tensor: torch.Tensor) -> str:
    text = str(tensor.dtype).removeprefix("torch.")
    with contextlib.suppress(RuntimeError), operators.hidden():
        text += f" {list(tensor.shape)}"
        if internals.has_values(tensor) and 0 < tensor.numel() <= MAX_READ:
            low, high = (number(each.item() + 0) for each in tensor.detach().cpu().aminmax())
            text += f" of {low}" if low == high else f" from {low} to {high}"
    return text

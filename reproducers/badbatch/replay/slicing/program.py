"""Defines `Program`: a straight line of operators that ends with the failing call."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from badbatch.batch.nested import map_leaves, tensors_in
from badbatch.hooks.internals import Operator


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor at one moment. In a program, one that no operation makes is a constant."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    data: torch.Tensor | None  # a copy on the host; None stands for zeros
    name: str = ""  # the path of a leaf of the batch, or the name of a weight
    in_batch: bool = False
    made_by: str = ""  # for a constant that stands for a result: the operator that made it

    @property
    def is_of_model(self) -> bool:
        """Whether this constant is a parameter or a result. A new model has the same buffers."""
        return (
            bool(self.made_by or (self.name and self.dtype.is_floating_point)) and not self.in_batch
        )

    def holding(self, data: torch.Tensor | None) -> "Value":
        return replace(self, data=data)

    def tensor(self) -> torch.Tensor:
        return zeros(*self.shape, dtype=self.dtype) if self.data is None else self.data.clone()


@dataclass(frozen=True, eq=False)
class Operation:
    """One call, with a `Value` in place of each tensor."""

    operator: Operator | None
    """None gives its first argument as it is after the writes, through views, in the others."""
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    outputs: tuple[Value, ...] = ()
    recorded_shapes: tuple[tuple[int, ...], ...] = ()  # of its inputs, in the step itself
    line: str = ""  # "model.py:31"
    code: str = ""  # the text of that line
    returns_several: bool = False
    ends_line: bool = False  # so its result is what that line assigns

    @property
    def name(self) -> str:
        return self.operator.overloadpacket.__name__ if self.operator else ""

    @property
    def inputs(self) -> list[Value]:
        return [*_values_in((self.args, dict(self.kwargs)))]

    def arguments(self, meaning: Mapping[Value, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns `args` and `kwargs`, with what `meaning` has in place of each value."""
        args, kwargs = map_leaves(
            lambda x: meaning.get(x, x) if isinstance(x, Value) else x,
            (self.args, dict(self.kwargs)),
        )
        return args, kwargs

    def run(self, tensors: dict[Value, torch.Tensor]) -> None:
        """Adds its outputs to `tensors`, and any constant that it is the first to read."""
        tensors.update({each: each.tensor() for each in self.inputs if each not in tensors})
        args, kwargs = self.arguments(tensors)
        result = self.operator(*args, **kwargs) if self.operator else args[0]
        tensors.update(zip(self.outputs, tensors_in(result), strict=bool(self.outputs)))


@dataclass(frozen=True)
class Program:
    """Invariant: the last operation depends on every other one."""

    operations: tuple[Operation, ...]

    @classmethod
    def of(cls, operations: tuple[Operation, ...]) -> "Program":
        """Keeps the last operation, and those that it depends on."""
        kept, needed = [operations[-1]], set(operations[-1].inputs)
        for operation in reversed(operations[:-1]):
            if not needed.isdisjoint(operation.outputs):
                kept.append(operation)
                needed.update(operation.inputs)
        return cls(tuple(reversed(kept)))

    @property
    def last(self) -> Operation:
        return self.operations[-1]

    @property
    def values(self) -> list[Value]:
        """All that an operation reads, in the order of their first use."""
        return [*dict.fromkeys(value for each in self.operations for value in each.inputs)]

    @property
    def constants(self) -> list[Value]:
        made = {value for each in self.operations for value in each.outputs}
        return [value for value in self.values if value not in made]

    def replacing(self, changes: Mapping[Value, Value]) -> "Program":
        def changed(operation: Operation) -> Operation:
            if changes.keys().isdisjoint(operation.inputs):
                return operation
            args, kwargs = operation.arguments(changes)
            return replace(operation, args=args, kwargs=kwargs)

        return Program.of(tuple(map(changed, self.operations)))


def _values_in(argument: Any) -> Iterator[Value]:
    if isinstance(argument, Value):
        yield argument
    elif isinstance(argument, list | tuple | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from _values_in(item)


def zeros(*sizes: Any, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Does as `torch.zeros`, but a large table costs nothing until its rows are read."""
    shape = tuple(sizes[0]) if sizes and not isinstance(sizes[0], int) else sizes
    if (size := math.prod(shape) * dtype.itemsize) < 1 << 20:
        return torch.zeros(shape, dtype=dtype)
    return torch.from_numpy(np.zeros(size, np.uint8)).view(dtype).view(shape)

"""Runs a program on the host, under the guard, and says how it ends."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch

from badbatch.guards.table import BadArgument, Rule
from badbatch.guards.violation import Violation
from badbatch.guards.watch import Watch
from badbatch.hooks.operators import Call
from badbatch.replay.slicing.program import Operation, Program, Value

MAX_ELEMENTS = 1 << 26  # of one tensor; a bypassed reshape can make a broadcast explode

# PyTorch checks the shapes in the public function, and then calls one of these.
_INTERNAL = re.compile(r"^(_|native_|mkldnn_|cudnn_|miopen_)|_backward")


@dataclass(frozen=True)
class ProgramEnding:
    error: tuple[object, ...]  # of the last operation
    arguments: tuple[object, ...]  # their shapes, and which values offend
    nan_maker: Value | None  # the first result that has NaN, where its inputs have none


class ProgramRunner:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._watch = Watch(rules, self._raise, modules={}, places_backward=False)
        self._offending = b""

    def error_of(self, action: Callable[[], object]) -> tuple[object, ...] | None:
        """Returns what tells one error from another. Where a value stands does not."""
        try:
            with self._watch.active():
                action()
        except Violation as found:
            return found.kind, found.argument, str(found.value), found.valid
        except Exception as error:
            return type(error), str(error)
        return None

    def ending(self, program: Program) -> ProgramEnding | None:
        """Returns None unless the last operation fails, and no other."""
        tensors: dict[Value, torch.Tensor] = {}
        nan_makers: list[Value] = []

        def lead_up() -> None:
            for operation in program.operations[:-1]:
                _check_size(operation, tensors)
                _check_shapes(operation, tensors)
                operation.run(tensors)
                if not nan_makers and makes_nan(operation, tensors.get):
                    nan_makers.append(operation.outputs[0])
            _check_shapes(program.last, tensors)

        self._offending = b""
        error = None if self.error_of(lead_up) else self.error_of(lambda: program.last.run(tensors))
        if error is None:
            return None
        shapes = (tensors[each].shape for each in program.last.inputs)
        return ProgramEnding(error, (*shapes, self._offending), next(iter(nan_makers), None))

    def _raise(self, violation: Violation, found: BadArgument, _: Call) -> NoReturn:
        self._offending = b"" if found.bad is None else found.bad.numpy().tobytes()
        raise violation


def makes_nan(operation: Operation, data_of: Callable[[Value], torch.Tensor | None]) -> bool:
    def has_nan(value: Value) -> bool:
        data = data_of(value) if value.dtype.is_floating_point else None
        return data is not None and bool(data.isnan().any())

    if "empty" in operation.name:  # its result is whatever the memory held
        return False
    return any(map(has_nan, operation.outputs)) and not any(map(has_nan, operation.inputs))


def _check_size(operation: Operation, tensors: dict[Value, torch.Tensor]) -> None:
    broadcasts = operation.operator and torch.Tag.pointwise in operation.operator.tags
    if broadcasts and math.prod(np.broadcast_shapes(*_shapes(operation, tensors))) > MAX_ELEMENTS:
        raise MemoryError


def _check_shapes(operation: Operation, tensors: dict[Value, torch.Tensor]) -> None:
    """Refuses new shapes for an operator that trusts its tensors to fit each other.

    With a convolution bypassed, `native_batch_norm` would write past its running mean.
    """
    operator, shapes = operation.operator, _shapes(operation, tensors)
    if operator is None or len(shapes) < 2 or torch.Tag.pointwise in operator.tags:
        return
    is_trusting = operator.namespace != "aten" or _INTERNAL.search(operation.name)
    if is_trusting and shapes != operation.recorded_shapes:
        raise ValueError(f"{operator} has not run on these shapes")


def _shapes(
    operation: Operation, tensors: dict[Value, torch.Tensor]
) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(tensors[x].shape) if x in tensors else x.shape for x in operation.inputs)

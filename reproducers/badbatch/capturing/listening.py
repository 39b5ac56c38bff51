"""Hears the calls of losses, and of the operators that have a rule, before they run."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from badbatch.capturing.outside_calls import LOSSES
from badbatch.guards.select import rules_for
from badbatch.guards.watch import Call
from badbatch.hooks import internals

_LISTENERS: list[Callable[[Call], None]] = []


@contextlib.contextmanager
def listening(listener: Callable[[Call], None]) -> Iterator[None]:
    _add_kernels()
    _LISTENERS.append(listener)
    try:
        with internals.CAPTURE.on():
            yield
    finally:
        _LISTENERS.remove(listener)


@functools.cache
def _add_kernels() -> None:
    ruled = [name for rule in rules_for(None, None) for name in rule.operators]
    names = [*LOSSES, *ruled, *(f"{name}_" for name in ruled if "." not in name)]
    for operator in {operator for name in names for operator in internals.overloads(name)}:
        internals.CAPTURE.add(operator, functools.partial(_kernel, operator))


def _kernel(operator: internals.Operator, /, *args: Any, **kwargs: Any) -> Any:
    with internals.not_intercepting():
        for listener in _LISTENERS:
            listener(Call(operator, args, kwargs))
    with internals.CAPTURE.off():  # the guard stays on, for the operators inside a composite
        return operator(*args, **kwargs)

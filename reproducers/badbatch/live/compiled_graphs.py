"""Runs a compiled graph eagerly, under the guard, when one of its inputs seems out of range."""

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from badbatch.guards import compiled
from badbatch.hooks import internals
from badbatch.processes.patching import Wrapper

_IS_RUNNING = ContextVar("is_running", default=False)


def guarding(violations: Callable[[], int | None], graph: Any) -> Wrapper:
    """Wraps the compiled graph. `violations` gives the guard's count, or None with no guard."""
    limits: list[compiled.InputLimit] = []
    with contextlib.suppress(Exception):  # a graph that we cannot read must still be compiled
        limits = compiled.limits_of(graph.graph)

    def run(fused: Callable[..., Any], *inputs: Any) -> Any:
        before = violations()
        if limits and before is not None and (suspected := compiled.exceeded(limits, inputs)):
            outputs = graph(*inputs)
            if violations() == before:  # it does not use those values, as where it slices them off
                limits[:] = [each for each in limits if each not in suspected]
            return outputs
        return fused(*inputs)

    def marked(fused: Callable[..., Any], *inputs: Any) -> Any:
        token = _IS_RUNNING.set(True)
        try:
            return run(fused, *inputs)
        finally:
            _IS_RUNNING.reset(token)

    return lambda fused: functools.partial(marked, fused)


def is_running() -> bool:
    """Returns whether the call comes from compiled code, forward or backward."""
    return _IS_RUNNING.get() or internals.running_backward() == "compiled_function"

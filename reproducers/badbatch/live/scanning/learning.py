"""Traces the first steps of a quick scan, to learn which of a batch's values reach which rule."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from badbatch.batch.tree import Node
from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.guards.watch import Watch
from badbatch.hooks import internals, operators
from badbatch.hooks.observer import unobserved
from badbatch.hooks.operators import Call
from badbatch.hooks.sites import Site
from badbatch.live import monitor
from badbatch.live.scanning.limits import Columns, Passed, Range, sizes_of
from badbatch.live.scanning.pending import PendingBatch
from badbatch.output import wording
from badbatch.replay.requests import Trial
from badbatch.replay.trace import Trace

MAX_COLUMNS = 256
MAX_WAITING = 16  # batches that are handed out while a traced one is not run


class _ForwardTrace(Trace):
    """Lets backward pass untraced, since it meets the same indices again."""

    def observe(self, call: Call) -> Any:
        return super().observe(call) if internals.running_node() is None else call.run()


class Learner:
    def __init__(self) -> None:
        self._trace: Trace | None = None
        self._mode, self._thread = contextlib.ExitStack(), threading.get_ident()
        self._owners: dict[str, tuple[PendingBatch, Node]] = {}  # by the path in the trace
        self._waiting: list[PendingBatch] = []
        self._idle = 0

    def close(self) -> None:
        self._mode.close()
        self._trace, self._owners, self._waiting, self._idle = None, {}, [], 0

    def close_if_idle(self) -> None:
        """Ends the trace if no batch needs it. Even set aside, it slows the data set's code."""
        if not self._waiting and threading.get_ident() == self._thread:
            self.close()

    def aside(self) -> contextlib.AbstractContextManager[object]:
        """Keeps the trace out of the data set's code, and of the workers that it forks."""
        return unobserved() if self._trace else contextlib.nullcontext()

    def hand_out(self, batch: PendingBatch) -> None:
        if threading.get_ident() != self._thread:  # a trace sees one thread, so nothing is learned
            return
        # A sample must not be convicted of a failure that only the trace has caused.
        if batch.plan.is_probe or not batch.origin.loop.limits.is_learning:
            self._idle += 1
            if not self._waiting or self._idle > MAX_WAITING:
                self.close()
            return
        if self._trace is None:
            self._trace = _ForwardTrace(
                Trial(), Watch((), lambda *_: False), {}, backward=False, lets_compile=True
            )
            self._mode.enter_context(self._trace)
        self._waiting.append(batch)
        for leaf in batch.nodes:
            self._owners[path := str(len(self._owners))] = batch, leaf
            self._trace.add_leaf(Node(path, leaf.pattern, leaf.value, leaf.shape))

    def settle(self, batch: PendingBatch) -> None:
        limits, was_traced = batch.origin.loop.limits, batch in self._waiting
        self._waiting = [each for each in self._waiting if each is not batch]
        if not (batch.fault or batch.row_faults):
            with self.aside():
                limits.widen(batch.leaves)
            limits.steps += was_traced

    def wants(self, call: Call) -> bool:
        is_forward = internals.running_node() is None
        return self._trace is not None and is_forward and not monitor.is_paused()

    def take(self, unread: BadArgument, describe: Callable[[], Violation], call: Call) -> None:
        assert self._trace and unread.tensor is not None
        with operators.hidden():
            copies = self._trace.copies_in(unread.tensor)
            for path in self._trace.inputs_of([unread.tensor]):
                batch, leaf = self._owners[path]
                if path in copies:
                    _note(batch, leaf.pattern, _columns(copies[path]), unread, describe())
                else:
                    batch.origin.loop.limits.computed.setdefault(leaf.pattern, Passed())


def _note(
    batch: PendingBatch, field: str, columns: Columns, unread: BadArgument, violation: Violation
) -> None:
    low, high = unread.valid
    sizes = {dim for dim, size in sizes_of(batch.leaves).items() if size == high + 1}
    call = wording.call(violation.op, Site(violation.module, violation.line), {})
    ranges = batch.origin.loop.limits.ranges
    ranges.setdefault((field, columns, call), Range(low, high, sizes)).see(high, sizes)


def _columns(used: torch.Tensor) -> Columns:
    """Returns the columns that a call has used, if few. In a table, each has its own limit."""
    if used.ndim < 2 or used.shape[-1] > MAX_COLUMNS:
        return None
    columns = used.flatten(0, -2).any(0).nonzero().flatten().tolist()
    return tuple(columns) if 2 * len(columns) <= used.shape[-1] else None

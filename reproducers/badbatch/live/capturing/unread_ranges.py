"""Checks ranges on the device, and reads the results of many checks at once."""

import weakref
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from badbatch.guards.table import BadArgument, distinct, extremes, values_in
from badbatch.guards.violation import Violation
from badbatch.guards.watch import Breach, located
from badbatch.hooks import internals, operators
from badbatch.hooks.operators import Call
from badbatch.live import pinned
from badbatch.live.capturing.recorder import RecordedStep


@dataclass(eq=False)
class Check:
    unread: BadArgument
    violation: Violation  # as it will be, but for the value
    operator: internals.Operator
    step: RecordedStep
    ends: Tensor  # the least and the greatest value, on the device
    version: int

    def has_failed(self) -> Tensor:
        """Returns the answer as a tensor on the device, so that nothing waits."""
        low, high = self.unread.valid
        least, most = self.ends.double().unbind()
        return ~((least >= low) & (most <= high))

    def breach(self, least: float, most: float) -> Breach:
        found, tensor = self.unread, self.unread.tensor
        assert tensor is not None
        exact = None
        if internals.version_of(tensor) == self.version:  # or only the value is still known
            with operators.paused():
                exact = values_in(tensor, *found.valid, found.kind, found.among)
        found = replace(found, is_unread=False, bad=exact.bad if exact else None)
        violation = replace(self.violation, value=least if least < found.valid[0] else most)
        return Breach(located(violation, found), found, Call(self.operator, (tensor,), {}))


class UnreadRanges:
    def __init__(self) -> None:
        self.unsent: list[Check] = []
        self._sent: list[tuple[list[Check], Tensor, pinned.QueuePoint]] = []
        self._copies: dict[tuple[Any, ...], Tensor] = {}
        self._made = weakref.WeakKeyDictionary[Any, tuple[float, float, bool]]()  # by storage

    def __bool__(self) -> bool:
        return bool(self.unsent or self._sent)

    def is_safe(self, unread: BadArgument) -> bool:
        """Returns whether these are safe values of our own, as backward meets them again."""
        assert unread.tensor is not None
        if (made := self._made.get(unread.tensor.untyped_storage())) is None:
            return False
        low, high, has_exempt = made
        is_within = unread.valid[0] <= low and high <= unread.valid[1]
        return is_within and (unread.among is not None or not has_exempt)

    def add(
        self, unread: BadArgument, violation: Violation, call: Call, step: RecordedStep
    ) -> Tensor:
        """Returns the values, with the nearest valid one in place of any that is out of range."""
        tensor, among = unread.tensor, unread.among
        assert tensor is not None
        with operators.hidden():
            values = tensor.detach()
            ends, safe = extremes(values, among), self._safe(tensor, unread)
        kept, version = replace(unread, tensor=values), internals.version_of(values)
        self.unsent.append(Check(kept, violation, call.operator, step, ends, version))
        self._made[safe.untyped_storage()] = (*unread.valid, among is not None)
        return safe

    def send(self) -> None:
        """Starts the results on their way to the host, so that any later wait brings them."""
        if not self.unsent:
            return
        groups, self._copies = defaultdict(list), {}
        unsent, self.unsent = self.unsent, []
        for check in unsent:
            groups[check.ends.device, check.ends.dtype].append(check)
        with operators.hidden():
            for checks in groups.values():
                ends = pinned.sent(torch.stack([each.ends for each in checks]))
                self._sent.append((checks, ends, pinned.QueuePoint()))

    def read(self) -> tuple[Breach, RecordedStep] | None:
        """Returns the first check that has failed, and forgets all."""
        order = {check: n for n, check in enumerate(self.unsent)}
        self.send()
        sent, self._sent = self._sent, []
        for _, _, mark in reversed(sent):
            mark.wait()
        failed = [
            (check, least, most)
            for checks, ends, _ in sent
            for check, (least, most) in zip(checks, ends.tolist(), strict=True)
            if not check.unread.valid[0] <= least <= most <= check.unread.valid[1]
        ]
        if not failed:
            return None
        check, least, most = min(failed, key=lambda each: order.get(each[0], -1))
        return check.breach(least, most), check.step

    def _safe(self, tensor: Tensor, unread: BadArgument) -> Tensor:
        low, high = unread.valid
        if tensor.is_floating_point():
            safe = tensor.clone()  # gradients pass through it, and it saves nothing for them
            safe.detach().nan_to_num_().clamp_(low, high)
            return safe
        high = min(high, torch.iinfo(tensor.dtype).max)
        if unread.among is not None:
            return tensor.clamp(low, high).where(unread.among, tensor)
        # A graph's edges are used many times, and backward would keep a copy for each use. The one
        # copy is filled anew, since a kernel can write to the original without a trace.
        part = distinct(tensor)
        key = part.data_ptr(), part.shape, part.stride(), internals.version_of(part), low, high
        if key in self._copies:
            torch.clamp(part, low, high, out=self._copies[key].data)
        else:
            self._copies[key] = part.clamp(low, high)
        return self._copies[key].expand_as(tensor)

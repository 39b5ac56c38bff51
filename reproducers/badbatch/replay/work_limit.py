"""Ends a run on a CPU early, where going on would cost too much time or memory."""

import contextlib
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from badbatch.batch.nested import tensors_in
from badbatch.hooks import internals
from badbatch.hooks.operators import Call
from badbatch.replay.patches import Weights

ELEMENTS_AFTER_VIOLATION = 1 << 25  # that the first replay computes; a fraction of a second
ELEMENTS_OF_WHOLE_RUN = 1 << 31  # that the audit may compute on a CPU; about a minute


class OutOfReach(BaseException):
    """Ends the run. The user's `except` must not catch it."""


@dataclass
class WorkLimit:
    weights: Weights
    bytes_left: float = math.inf  # of weights that have not been read yet
    elements_left: float = math.inf
    _read: set[int] = field(default_factory=set)

    def spend(self, call: Call, result: Any) -> None:
        if not isinstance(call.operator, internals.Operator) or call.operator.is_view:
            return
        if self.elements_left < math.inf:
            self.elements_left -= sum(x.numel() for x in tensors_in(result) if not x.is_nested)
        if self.bytes_left < math.inf and "embedding" not in call.name:  # that reads a few rows
            for tensor in filter(internals.has_values, tensors_in(call.args)):
                address = tensor.untyped_storage().data_ptr()
                if address in self.weights and address not in self._read:
                    self._read.add(address)
                    self.bytes_left -= tensor.nbytes
        if min(self.elements_left, self.bytes_left) < 0:
            raise OutOfReach


def whole_run_elements() -> float:
    """Returns how many elements a run of the whole batch may compute on a CPU."""
    # A batch that filled a GPU must not fill the host: autograd may keep most that is computed.
    return min(ELEMENTS_OF_WHOLE_RUN, memory_bytes() / 8)


def memory_bytes() -> float:
    """Returns the memory of the machine, or of the container if that is less."""
    sizes = [math.inf]
    with contextlib.suppress(AttributeError, ValueError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(sizes)

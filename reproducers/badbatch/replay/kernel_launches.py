"""Makes a trial's Triton launches, and turns an access out of bounds into a violation."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from badbatch.contract.failure import Kind
from badbatch.guards import faults
from badbatch.guards.kernels.launches import Launch
from badbatch.guards.kernels.memory import Memory, Overrun
from badbatch.guards.table import BadArgument
from badbatch.guards.violation import Violation
from badbatch.hooks import operators
from badbatch.hooks.sites import Site, stack
from badbatch.replay.outcome import TracedViolation
from badbatch.replay.trace import Trace

log = logging.getLogger(__name__)


class CannotInterpret(Exception):
    """Triton's interpreter lacks something that a kernel uses. That is no fault of the user's."""


@dataclass
class KernelLaunches:
    interprets: bool
    trace: Trace
    site: Callable[[], Site]
    on_violation: Callable[[TracedViolation], None] | None  # None: the guard is off
    count: int = 0

    def launch(self, launch: Launch) -> Any:
        self.count += 1
        tensors = {name: x for name, x in launch.arguments.items() if torch.is_tensor(x)}
        with self.trace.last_call.noting(launch.name, launch.arguments):
            if not self.interprets:
                self.trace.add_launch([*tensors.values()], written=[])
                return launch.run_as_given()
        with operators.hidden():
            memory = self._interpreted(launch)
            if self.on_violation:
                for overrun in memory.overruns.values():
                    self.on_violation(self._traced(launch.name, overrun, tensors))
            self.trace.add_launch([*tensors.values()], [tensors[x] for x in memory.written])
        return None

    def _interpreted(self, launch: Launch) -> Memory:
        try:
            from badbatch.guards.kernels.interpreting import interpret, is_kernel

            def where() -> tuple[str, Site]:
                code, line = next((x.f_code, line) for x, line in stack() if is_kernel(x.f_code))
                return f"{os.path.basename(code.co_filename)}:{line}", self.site()

            interpret(launch, memory := Memory(where))
        except Exception as error:
            log.debug("the interpreter fails on %s: %s", launch.name, faults.describe(error))
            raise CannotInterpret(f"{launch.name}: {type(error).__name__}: {error}") from error
        return memory

    def _traced(
        self, kernel: str, overrun: Overrun, tensors: dict[str, torch.Tensor]
    ) -> TracedViolation:
        extent, site, kind = overrun.extent, overrun.site, Kind.ACCESS_OUT_OF_BOUNDS
        what = f"the offset at which {kernel} {overrun.verb} `{extent.name}` ({overrun.line})"
        violation = Violation(
            kind, kernel, site.module, site.line, what, overrun.offset, None, extent.valid,
            overrun.count, "",
        )  # fmt: skip
        indices = [tensors[each.name] for each in overrun.loaded_from]
        marked = _marked(indices[0], overrun.places) if len(indices) == 1 else None
        found = BadArgument(kind, extent.valid, indices[0] if indices else None, marked)
        traced = self.trace.traced_access(violation, found, indices)
        return replace(traced, slot=[*tensors].index(extent.name))


def _marked(tensor: torch.Tensor, places: set[int]) -> torch.Tensor | None:
    """Returns which of the tensor's values lie at these places of its storage."""
    flat = torch.zeros(tensor.untyped_storage().nbytes() // tensor.element_size(), dtype=torch.bool)
    flat[sorted(places - {-1})] = True
    marked = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return marked.to(tensor.device) if marked.any() else None

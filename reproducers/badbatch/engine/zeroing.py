"""Replaces values by zeros, wherever the failure stays and the control still passes.

The control matters because zeros can fail by themselves: a zero mask makes a NaN of its own.
"""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from badbatch.batch.cut import Plan
from badbatch.bundle.packing import own_name, pack, tensors_of
from badbatch.bundle.step.step import Step
from badbatch.engine.diagnosis.claims import BadValues, Claim, Control
from badbatch.engine.shrink import Shrunk
from badbatch.engine.trials import Trials
from badbatch.search.passes import sweep
from badbatch.search.search import Stopped, Verdict
from badbatch.search.subsets import search_among

MAX_EMBEDDED_BYTES = 1 << 20
MAX_WEIGHT_TRIALS = 60
MAX_LEAVES = 64
SMALL_BYTES = 256  # such a tensor costs nothing to embed, and may be a scale or a table


@dataclass(frozen=True)
class Zeroing:
    shrunk: Shrunk
    trials: Trials
    control: Control | None
    observed: bool  # the result also fails with the guard off, and must go on doing so

    def holds(self, plan: Plan, **changes: Any) -> bool:
        """Returns whether `plan` fails just as the result does, while its control still passes."""
        trials, before = self.trials, self.shrunk.outcome.violations
        verdict, outcome = trials.judge(plan, **changes)
        if verdict is not Verdict.FAILS:
            return False
        if before and outcome.violations[0].violation.summary != before[0].violation.summary:
            return False
        if self.control is None:  # no batch is known to pass, so only the failure can be compared
            was, now = self.shrunk.outcome, outcome
            return now.finished if before else now.failures[0].message == was.failures[0].message
        control = replace(self.control.plan, zeroed=plan.zeroed)
        return trials.passes(control, patches=self.control.patches, **changes)

    def all_but(self, source: Claim | None) -> Plan:
        """Returns the result's plan, with zeros in all but the cells that are at fault."""
        outcome = self.shrunk.outcome
        cells = [cell for each in outcome.violations if each.verbatim for cell in each.cells]
        cells += [origin.cell] if (origin := outcome.nan_origin) and origin.cell else []
        cells += source.cells if isinstance(source, BadValues) else ()
        spared = {
            leaf.path: tuple(dict.fromkeys(at for path, at in cells if path == leaf.path))
            for leaf in self.shrunk.numeric_leaves
        }
        return replace(self.shrunk.plan, zeroed=spared)

    def values(self, source: Claim | None) -> Plan:
        """Returns the result's plan, with zeros wherever they make no difference."""
        plan, outcome, spared = self.shrunk.plan, self.shrunk.outcome, self.all_but(source).zeroed

        def holds(plan: Plan) -> bool:
            # A rule may be stricter than this device, as about an id that no bag holds.
            by_rule = self.observed and outcome.violations
            return self.holds(plan) and not (by_rule and self._passes_unguarded(plan))

        if spared and holds(every := replace(plan, zeroed=spared)):
            return every
        for path in list(spared)[:MAX_LEAVES] if len(spared) > 1 else ():
            if holds(more := replace(plan, zeroed={**plan.zeroed, path: spared[path]})):
                plan = more
        return plan

    def _passes_unguarded(self, plan: Plan) -> bool:
        return not self.trials.under(guard=False, trace_nan=False).judge(plan)[1].raised

    def blank_weights(self, step: Step, plan: Plan, any_size: bool) -> frozenset[int]:
        """Returns the ids of the step's tensors that can be zeros.

        Without `any_size`, only sets of weights that the pytest file could embed are tried.
        """
        rest = step.without_batch()
        states = {id(rest.get(key)) for key in ("rng_state", "cuda_rng_state")}  # never zeroed
        every = tensors_of(rest)
        tensors = [x for x in every if x.nbytes > SMALL_BYTES and id(x) not in states]

        def blank(kept: frozenset[int]) -> frozenset[int]:
            return frozenset(id(each) for number, each in enumerate(tensors) if number not in kept)

        def works(kept: frozenset[int]) -> bool:
            zeros = blank(kept)
            if not any_size:
                stand_in = _packed(step, zeros)
            else:  # the trial process has the large ones already
                large = (x for x in enumerate(every) if x[1].nbytes > MAX_EMBEDDED_BYTES)
                own = {id(x): own_name(number) for number, x in large if id(x) not in zeros}
                stand_in = pack(rest, zeros, own)
            return bool(stand_in) and (not zeros or self.holds(plan, stand_in=stand_in))

        odd = frozenset(number for number, each in enumerate(tensors) if _is_odd(each))
        return blank(odd if works(odd) else _needed(tensors, works))


def embedded(step: Step, blank: Collection[int]) -> bytes | None:
    """Returns the step without its batch, packed, or None if the pytest file has no room for it."""
    try:
        result = _packed(step, blank)
    except (TypeError, AttributeError):  # an object that cannot be packed
        return None
    # Base 85 makes five characters of four bytes.
    return result if result and len(result) * 0.8 <= MAX_EMBEDDED_BYTES else None


def _packed(step: Step, blank: Collection[int]) -> bytes | None:
    rest = step.without_batch()
    size = sum(tensor.nbytes for tensor in tensors_of(rest) if id(tensor) not in blank)
    return pack(rest, blank) if size <= 8 * MAX_EMBEDDED_BYTES else None  # it may compress


def _is_odd(tensor: torch.Tensor) -> bool:
    """Returns whether it holds indices, a mask, NaN or infinity, which are likely to matter."""
    return (
        not tensor.is_floating_point() or tensor.element_size() < 2 or not tensor.sum().isfinite()
    )


def _needed(tensors: list[torch.Tensor], works: Callable[[frozenset[int]], bool]) -> frozenset[int]:
    """Finds the tensors that must keep their values by delta debugging, the largest first."""
    order = sorted(range(len(tensors)), key=lambda number: -tensors[number].nbytes)
    search = search_among(
        order, lambda kept: works(frozenset(kept)), 0, lambda n: tensors[n].nbytes
    )
    search.stopped = lambda: search.trials >= MAX_WEIGHT_TRIALS
    with contextlib.suppress(Stopped):
        sweep(search, 0)
    return frozenset(order[at] for at in search.best[0])

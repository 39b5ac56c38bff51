"""Fixes for NaN, infinity and rounding."""

import math
import re
from collections.abc import Iterator

from badbatch.batch.remap import Remap
from badbatch.contract.failure import Kind
from badbatch.engine.diagnosis.claims import BadValues, Change
from badbatch.engine.diagnosis.regions import blank_region
from badbatch.engine.fixes.fault import Fault, Proposal
from badbatch.output.wording import short_name
from badbatch.replay.patches import Epsilon, Float32, Sigmoid, ZeroInfinity

_POLES = {
    **dict.fromkeys(("sqrt", "rsqrt", "pow"), "Add a small epsilon under the root"),
    **dict.fromkeys(("log", "log2", "log10"), "Add a small epsilon inside the logarithm"),
    **dict.fromkeys(("div", "reciprocal"), "Add a small epsilon to the divisor"),
    **dict.fromkeys(("acos", "asin"), "Clamp the argument to just inside -1 and 1"),
}


def _not_finite_input(fault: Fault) -> Iterator[Proposal]:
    if not isinstance(source := fault.source, BadValues):
        return
    if not math.isfinite(fault.facts.value_at(source.cells[0])):
        field = fault.facts.layout.nodes[source.cells[0][0]].pattern
        text = (
            f"If those are missing values, fill them in as {field} is loaded, as by `nan_to_num`."
        )
        yield Proposal("fill_missing", text, (Change(remaps=(Remap(field, None, to=0),)),))


def _short_clip(fault: Fault) -> Iterator[Proposal]:
    if (origin := fault.facts.first_nan_origin) and origin.misalignment:
        text = (
            "That clip is too short for its transcript. Pass `zero_infinity=True` to the CTC loss, "
            "so that such clips add nothing."
        )
        yield Proposal("zero_infinity", text, (Change(patches=(ZeroInfinity(),)),))


def _empty_mask(fault: Fault) -> Iterator[Proposal]:
    origin, source = fault.facts.nan_origin, fault.source
    if not (isinstance(source, BadValues) and origin and fault.repair):
        return
    region = blank_region(fault.facts, source.cells)
    if region and re.search("softmax|attention", origin.op) and region.value == region.value:
        text = "That row is fully masked, and a softmax over nothing is NaN. Unmask one position."
        yield Proposal("unmask", text, (fault.repair,))
    elif region and origin.op == "aten.div" and region.value in (0, True) and origin.site.line:
        text = (
            f"That slice is empty, and is divided by at {origin.site.line}. Give it an entry, or "
            "add a small epsilon to the divisor."
        )
        yield Proposal("empty_mask", text, (fault.repair, _with_epsilon(origin.site.line)))


def _epsilon(fault: Fault) -> Iterator[Proposal]:
    origin = fault.facts.first_nan_origin
    if not origin or origin.is_held or not (line := origin.site.line):
        return
    if advice := _POLES.get(origin.backward_of or short_name(origin.op)):
        yield Proposal("epsilon", f"{advice} at {line}.", (_with_epsilon(line),))


def _half_precision(fault: Fault) -> Iterator[Proposal]:
    if not (fault.traced and (precision := fault.traced.precision)) or fault.facts.nan_origin:
        return
    violation = fault.traced.violation
    exact_to, high = 2048 if precision == "float16" else 256, violation.valid[1]
    if exact_to <= high < violation.value <= high * (1 + 2 / exact_to):
        text = (
            f"{precision} holds whole numbers exactly only up to {exact_to}, and can round an "
            "index up. Compute it in float32."
        )
        yield Proposal("float32", text, (Change(patches=(Float32(),)),))


def _logits(fault: Fault) -> Iterator[Proposal]:
    failure, traced = fault.facts.failure, fault.traced
    is_bce = failure.kind == Kind.PROBABILITY_OUT_OF_RANGE and "binary" in str(failure.op)
    if is_bce and traced and not traced.nan_origin and traced.violation.value < 0:
        text = "If the model's outputs are logits, use `BCEWithLogitsLoss`."
        yield Proposal("logits", text, (Change(patches=(Sigmoid(),)),))


def _with_epsilon(line: str) -> Change:
    return Change(patches=(Epsilon(line),))


PROPOSERS = (_not_finite_input, _short_clip, _empty_mask, _epsilon, _half_precision, _logits)

"""Fixes for a batch or a sample that is too long, too large or too small."""

from collections.abc import Iterator

import numpy as np

from badbatch.contract.failure import Kind
from badbatch.engine.diagnosis.claims import Change, TooLong, UnusualSize
from badbatch.engine.diagnosis.units import counted_along
from badbatch.engine.fixes.fault import Fault, Proposal
from badbatch.replay.patches import FewerNewTokens
from badbatch.search.kept import Kept

MAX_RESERVED = 8  # first rows of a position table that a model may keep for padding


def _new_tokens(fault: Fault) -> Iterator[Proposal]:
    """Only where the step calls `generate` does this change anything, and so pass its trial."""
    source, layout, traced = fault.source, fault.facts.layout, fault.traced
    if not (isinstance(source, TooLong) and traced and "embedding" in traced.violation.op):
        return
    prompt, positions = layout.axes[source.axis].size, int(traced.violation.valid[1]) + 1
    if source.axis != layout.batch_axis and prompt < positions:
        room = positions - prompt
        text = (
            f"The prompt takes {prompt} of the model's {positions} positions. Pass "
            f"`max_new_tokens={room}` or fewer to `generate`, or shorten the prompt."
        )
        yield Proposal("fewer_new_tokens", text, (Change(patches=(FewerNewTokens(room),)),))


def _too_long(fault: Fault) -> Iterator[Proposal]:
    if not isinstance(source := fault.source, TooLong):
        return
    if source.axis != fault.facts.layout.batch_axis:
        yield _truncated(fault, source.axis, source.passes_at)
    elif fault.facts.failure.kind == Kind.OUT_OF_MEMORY:
        text = f"Use batches of at most {source.passes_at} rows, and accumulate their gradients."
        cut = Change(cuts={source.axis: Kept.first(source.passes_at)})
        yield Proposal("smaller_batch", text, (cut,))


def _given_positions(fault: Fault) -> Iterator[Proposal]:
    """The batch may bring its own position ids, which count up along each row."""
    if not (field := fault.field) or len(field.leaf.shape) < 2:
        return
    values = fault.facts.values(field.leaf.path)
    axis = fault.facts.layout.axis_at((field.leaf.path, values.ndim - 1))
    are_positions = values.shape[-1] > 8 and np.mean(np.diff(values) == 1) > 0.5
    past = np.argwhere(values > field.high)[:, -1]
    if axis is not None and are_positions and past.size and past.min():
        yield _truncated(fault, axis, int(past.min()))


def _unusual_size(fault: Fault) -> Iterator[Proposal]:
    if not (isinstance(source := fault.source, UnusualSize) and fault.repair):
        return
    if source.size > source.nearest:
        text = f"Keep at most {source.nearest} of them in a sample, as the others have, or leave "
    else:
        text = f"Give each sample at least {source.nearest} items, as the others have, or leave "
    yield Proposal("usual_size", f"{text}such samples out.", (fault.repair,))


def _truncated(fault: Fault, axis: int, length: int) -> Proposal:
    start = _first_position(fault, axis, length)
    verb = f"The positions start at {start}. If that is meant, truncate"
    verb = verb if start > MAX_RESERVED else "Truncate"
    text = f"{verb} the batch to {counted_along(fault.facts.layout, axis, length)}."
    return Proposal("truncate", text, (Change(cuts={axis: Kept.first(length)}),))


def _first_position(fault: Fault, axis: int, passes_at: int) -> int:
    """Returns the offset of the positions, as in a cache, if both lengths give the same one."""
    if not (fault.traced and fault.facts.offending):
        return 0
    start = int(fault.traced.violation.valid[1]) + 1 - passes_at
    is_same = max(fault.facts.offending) + 1 - fault.facts.layout.axes[axis].size == start
    return start if is_same else 0


PROPOSERS = (_new_tokens, _too_long, _given_positions, _unusual_size)

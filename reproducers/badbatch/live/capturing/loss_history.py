"""Tells a loss that diverged over several steps from one that a single batch made infinite."""

import math
from collections.abc import Iterable

LEAST_STEPS = 3
LEAST_FACTOR = 100  # from the start of the growth to the last finite loss
RISE = 1.5  # over the least of the few losses before
LOOK_BACK = 3


def growth(losses: Iterable[tuple[str, float]]) -> str | None:
    """Says since which step the loss had been growing, if it had. Each loss has its step's name."""
    finite = [(step, abs(loss)) for step, loss in losses if math.isfinite(loss)]
    start = len(finite) - 1
    while start > 0:
        earlier = min(range(max(0, start - LOOK_BACK), start), key=lambda at: finite[at][1])
        if finite[earlier][1] * RISE > finite[start][1]:
            break
        start = earlier
    if start < 0:
        return None
    (step, low), (_, high) = finite[start], finite[-1]
    # One outlier is no trend, however large.
    raised = sum(loss > RISE * low for _, loss in finite[start:])
    is_growth = raised >= LEAST_STEPS and high > LEAST_FACTOR * max(low, finite[0][1])
    text = f"the loss had been growing since {step}, from {low:.3g} to {high:.3g}"
    return text if is_growth else None

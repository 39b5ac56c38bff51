"""The fix for a value that a transform has made of a sound record."""

import re
from collections.abc import Iterator

from badbatch.engine.fixes.fault import Fault, Proposal

_RESAMPLES = re.compile(r"\band (interpolate|upsample\w*|grid_sampler?) at ")


def _transform(fault: Fault) -> Iterator[Proposal]:
    if made_by := fault.culprit and fault.culprit.made_by:
        text = "The stored values are in range, so change the call that takes them out of it."
        if _RESAMPLES.search(made_by):
            text += ' Resample a mask with `mode="nearest"`.'
        yield Proposal("transform", text)


PROPOSERS = (_transform,)

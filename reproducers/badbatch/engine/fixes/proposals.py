"""Lists the fixes that fit a fault, the likeliest first."""

from collections.abc import Iterator

from badbatch.engine.fixes import kernels, lengths, model, numerics, pipeline, samples, values
from badbatch.engine.fixes.fault import Fault, Proposal

# A fault of the data set alone comes last, since any bad row is cured by leaving it out.
_SUBJECTS = (pipeline, kernels, model, numerics, lengths, values, samples)


def proposals(fault: Fault) -> Iterator[Proposal]:
    for subject in _SUBJECTS:
        for propose in subject.PROPOSERS:
            yield from propose(fault)

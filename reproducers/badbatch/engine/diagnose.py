"""Stage 5: runs variations of the smallest batch, to learn why it fails and what of it matters."""

import contextlib
from dataclasses import dataclass

from badbatch.axes.cut import Plan
from badbatch.diagnosis.facts import Facts
from badbatch.engine.confirm import Confirmation, Confirmed
from badbatch.engine.control import Control, find_control
from badbatch.engine.deadline import Deadline
from badbatch.engine.load import Job
from badbatch.engine.shrink import Shrunk
from badbatch.engine.trials import Replays, Trials
from badbatch.engine.zeroing import Zeroing, numeric_leaves, packed_whole
from badbatch.replay.outcome import Outcome
from badbatch.search.search import Stopped


@dataclass(frozen=True)
class Diagnosis:
    shrunk: Shrunk
    confirmation: Confirmation
    facts: Facts
    control: Control | None
    zeroed: Plan  # the smallest batch, with zeros for the values that do not matter
    described: Outcome  # its run, with the failing call and the code that it imported
    packed: bytes | None  # the step without its batch, if that is small enough to embed
    is_complete: bool  # no check was cut short
    was_interrupted: bool


def diagnose(
    job: Job, shrunk: Shrunk, confirmation: Confirmation, replays: Replays, deadline: Deadline
) -> Diagnosis:
    trials, step = shrunk.trials(Trials(replays, deadline.diagnosis_is_over)), job.bundle.step
    control, zeroed, described, packed = None, shrunk.plan, shrunk.outcome, None
    try:
        control = find_control(shrunk, trials)
        zeroing = Zeroing(shrunk, trials, control, isinstance(confirmation, Confirmed))
        zeroed = zeroing.values()
        # After the zeros, so that the operator's test shows no value that the model's test hides.
        described = trials.judge(zeroed, describe=True)[1]
        with contextlib.suppress(TypeError, AttributeError):  # an object that cannot be packed
            packed = zeroing.weights(step, zeroed)
        is_complete = True
    except Stopped:
        is_complete = False
        with contextlib.suppress(TypeError, AttributeError):
            packed = packed_whole(step)
    target, leaves = shrunk.target, numeric_leaves(shrunk)
    facts = Facts(
        target.failure,
        tuple(target.violations_in(target.original)),
        next(iter(shrunk.outcome.violations), None),
        target.original.nan_origin,
        shrunk.layout,
        shrunk.plan,
        tuple(leaf.path for leaf in leaves if zeroed.zeroed.get(leaf.path, True)),
        shorter_passes=bool(control and control.is_shorter),
    )
    return Diagnosis(
        shrunk,
        confirmation,
        facts,
        control,
        zeroed,
        described,
        packed,
        is_complete,
        deadline.interrupted,
    )

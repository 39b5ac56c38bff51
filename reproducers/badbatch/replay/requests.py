"""What may be asked of a trial process. All of it is plain data."""

from dataclasses import dataclass, field

from badbatch.batch.cut import Plan
from badbatch.replay.patches import Patch


@dataclass(frozen=True)
class Conditions:
    """How the step must be run for the failure to show."""

    guard: bool = True  # repair each violation and run on, to see whether the rest is valid
    seed: int | None = None  # None: the generator states that the bundle holds
    trace_nan: bool = False  # costs a pass over every operator's output
    interprets: bool = False  # Triton kernels run on the host, checked, even if there is a GPU
    uncached: bool = False  # without CUDA's caching allocator, whose large blocks hide overruns
    new_process: bool = False  # for each run, since the step leaves state that no snapshot reaches
    repeats: int = 1  # how many passes in a row clear a candidate of a flaky failure


@dataclass(frozen=True)
class TellEarly:
    """Asks to hear of the first violation at once. On a CPU, the step runs on only a little."""


@dataclass(frozen=True)
class FollowLeaf:
    """Asks for the violation's `chain`: the operators from this leaf to the failing call."""

    path: str


@dataclass(frozen=True)
class NameCall:
    """Asks for the error's `call`: the one that raised it, with its arguments."""


@dataclass(frozen=True)
class ListOperators:
    """Asks for what a pytest file needs: the outcome's `listing` and `sources`."""


@dataclass(frozen=True)
class ListCounters:
    """Asks for the outcome's `counters`."""


@dataclass(frozen=True)
class ListViolations:
    """Asks for many more violations than usual. On a CPU, a very large step ends early."""


Question = TellEarly | FollowLeaf | NameCall | ListOperators | ListCounters | ListViolations


@dataclass(frozen=True)
class Trial:
    """One run of the step, on the batch that `plan` makes."""

    plan: Plan = field(default_factory=Plan)
    conditions: Conditions = field(default_factory=Conditions)
    patches: tuple[Patch, ...] = ()  # changes to the model, such as a fix that is being tried
    stand_in: bytes | None = None  # a packed bundle to run instead, as a pytest file would
    question: Question | None = None


@dataclass(frozen=True)
class FindConstructors:
    """Asks for the outcome's `constructors`. The step does not run."""

    conditions: Conditions


TrialRequest = Trial | FindConstructors

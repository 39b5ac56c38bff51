"""Stage 5: runs variations of the smallest batch, to see what its failure needs."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from badbatch.batch.cut import Plan
from badbatch.bundle.bundle import Bundle
from badbatch.bundle.packing import pack
from badbatch.bundle.step.constructors import Constructor
from badbatch.contract.failure import Kind
from badbatch.cuda import error_texts
from badbatch.engine.confirm import Confirmation, Confirmed
from badbatch.engine.control import MAX_NEIGHBOURS, doubled, nearest_passing, neighbours
from badbatch.engine.deadline import Deadline
from badbatch.engine.diagnosis.claims import AnyInput, Claim, Control, GrowingLoss, RandomDraw
from badbatch.engine.diagnosis.facts import Facts
from badbatch.engine.load import Job
from badbatch.engine.redact import Redaction, redact
from badbatch.engine.shrink import Shrunk
from badbatch.engine.sources import suggestions
from badbatch.engine.trials import Replays, Trials
from badbatch.engine.zeroing import Zeroing
from badbatch.guards.violation import Violation
from badbatch.replay.outcome import Outcome
from badbatch.replay.patches import SmallWeights
from badbatch.replay.requests import ListOperators, NameCall
from badbatch.search.search import Stopped


@dataclass(frozen=True)
class Diagnosis:
    """What is true of the smallest batch. Whatever a stop cut short keeps its default."""

    shrunk: Shrunk
    confirmation: Confirmation
    facts: Facts
    zeroed: Plan  # the smallest batch, with zeros for the values that do not matter
    described: Outcome  # its run, with the failing operators and the code that it imported
    source: Claim | None = None
    control: Control | None = None
    values_that_matter: tuple[str, ...] | None = None  # the leaves that zeros cannot replace
    blank: frozenset[int] = frozenset()  # the ids of the step's tensors that can be zeros
    constructors: Mapping[str, Constructor] = field(default_factory=dict)
    call: str | None = None  # that faulted, where no rule applies
    access: Violation | None = None  # what Triton's interpreter makes of an illegal access
    redaction: Redaction | None = None
    is_complete: bool = False


def diagnose(
    job: Job, shrunk: Shrunk, confirmation: Confirmation, replays: Replays, deadline: Deadline
) -> Diagnosis:
    trials, step = shrunk.trials(Trials(replays, deadline.diagnosis_is_over)), job.bundle.step
    target, whole = shrunk.target, shrunk.target.original
    violations, layout = tuple(target.violations_in(whole)), shrunk.layout
    facts = Facts(target.failure, violations, whole.nan_origin, layout, shrunk.best, step.classes())
    found = Diagnosis(shrunk, confirmation, facts, shrunk.plan, shrunk.outcome)
    with contextlib.suppress(Stopped):
        # A loss may grow for a while, and then meet a sample that no weights would survive.
        growth = job.capture.loss_growth
        if growth and not trials.fails(shrunk.plan, patches=(SmallWeights(),)):
            found = replace(found, source=GrowingLoss(growth))
        else:
            found = _with_source(found, trials)
        found = found if target.traced else _with_call(found, job, trials)
        found = _with_zeros(found, trials)
        found = _with_model(found, job, trials)
        found = replace(found, is_complete=True)
    if job.request.options.redact:
        found = _redacted(found, job.bundle, trials)
    return found


def _with_source(found: Diagnosis, trials: Trials) -> Diagnosis:
    source = next(suggestions(found.facts, found.shrunk, trials), None)
    control = getattr(source, "control", None)
    if not (control or isinstance(source, RandomDraw)):  # there, a cut passes by luck
        control = nearest_passing(found.shrunk, trials)
    return replace(found, source=source, control=control)


def _with_call(found: Diagnosis, job: Job, trials: Trials) -> Diagnosis:
    """Looks closer at an error of the device, or of an extension, that no rule explains."""
    plan, failure = found.shrunk.plan, found.shrunk.target.failure
    if error_texts.kind_of(failure.message) in (None, Kind.OUT_OF_MEMORY):
        return found
    trials = trials.under(uncached=False)  # or the process may not live to answer
    if not job.request.options.redact:
        raised = trials.run(plan, patient=True, question=NameCall()).raised
        is_same = raised and raised.failure.kind == failure.kind
        found = replace(found, call=raised.call if raised and is_same else None)
    if failure.kind == Kind.ILLEGAL_MEMORY_ACCESS and trials.replays.launched_triton:
        seen = trials.under(guard=True, interprets=True).run(plan, patient=True).violations
        accesses = (x.violation for x in seen if x.violation.kind is Kind.ACCESS_OUT_OF_BOUNDS)
        found = replace(found, access=next(accesses, None))
    return found


def _with_zeros(found: Diagnosis, trials: Trials) -> Diagnosis:
    zeroed = _zeroing(found, trials).values(found.source)
    # After the zeros, so that the operator's test shows no value that the model's test hides.
    described = trials.judge(zeroed, question=ListOperators())[1]
    leaves = found.shrunk.numeric_leaves
    matter = tuple(leaf.path for leaf in leaves if zeroed.zeroed.get(leaf.path, True))
    found = replace(found, zeroed=zeroed, described=described, values_that_matter=matter)
    if found.source is None and _fails_on_any_input(found, trials):
        return replace(found, source=AnyInput())
    return found


def _with_model(found: Diagnosis, job: Job, trials: Trials) -> Diagnosis:
    """Adds what the result files need to know of the model: its weights and its constructor."""
    options, listing = job.request.options, found.described.listing
    is_short = listing and listing.is_checked and options.expect != "fixed"
    if options.redact or options.weights == "needed" or not is_short:
        with contextlib.suppress(TypeError, AttributeError):  # an object that cannot be packed
            zeroing, any_size = _zeroing(found, trials), options.weights == "needed"
            blank = zeroing.blank_weights(job.bundle.step, found.zeroed, any_size)
            found = replace(found, blank=blank)
    # A constructor's arguments come from the model's attributes, which redaction has not seen.
    if not options.redact and job.weights_that_fit == math.inf:
        found = replace(found, constructors=trials.constructors())
    return found


def _redacted(found: Diagnosis, bundle: Bundle, trials: Trials) -> Diagnosis:
    zeroing, blank = _zeroing(found, trials), found.blank
    if found.values_that_matter is None:  # it was stopped, and no value may leave untested
        found = replace(found, zeroed=zeroing.all_but(found.source))
    redaction = redact(bundle, zeroing, found.zeroed, blank)
    described = replace(found.described, listing=None)  # its constants may hold what was taken out
    with contextlib.suppress(Stopped):
        stored = {**redaction.bundle.step.without_batch(), **redaction.batch.value}
        described = trials.run(Plan(), question=ListOperators(), stand_in=pack(stored, blank))
    return replace(found, redaction=redaction, described=described)


def _fails_on_any_input(found: Diagnosis, trials: Trials) -> bool:
    shrunk, leaves = found.shrunk, found.shrunk.numeric_leaves
    is_tested = shrunk.is_complete and leaves and not found.values_that_matter
    layout, plan = shrunk.layout, shrunk.plan
    parts = [x for x in layout.root.leaves() if x.shape and layout.is_alive(x.path, plan)]
    has_other_parts = len(leaves) < len(parts)
    if not is_tested or has_other_parts or found.control or shrunk.needs_seed or shrunk.rate < 1:
        return False
    at_floor = all(len(kept) <= 1 for kept in shrunk.best)
    others = [each.plan for each in islice(neighbours(shrunk), MAX_NEIGHBOURS)]
    # The whole batch may hold nothing but zeros, as one of mere padding does.
    cells = (cell for leaf in leaves for cell in found.facts.kept_cells(leaf.path))
    ones = replace(plan, edits=dict.fromkeys(cells, 1))
    return at_floor and all(map(trials.fails, [ones, *others, *doubled(shrunk)]))


def _zeroing(found: Diagnosis, trials: Trials) -> Zeroing:
    return Zeroing(found.shrunk, trials, found.control, isinstance(found.confirmation, Confirmed))

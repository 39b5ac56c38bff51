"""Takes the first claim that the whole batch bears out, and then the first fix that cures it."""

import contextlib
import logging
from dataclasses import dataclass, replace
from itertools import chain, islice

from badbatch.bundle.record import Culprit
from badbatch.engine.audit import values
from badbatch.engine.audit.checks import check, with_faulty_rows
from badbatch.engine.audit.upheld import Upheld
from badbatch.engine.audit.whole import Effect, Whole
from badbatch.engine.deadline import Deadline
from badbatch.engine.diagnose import Diagnosis
from badbatch.engine.diagnosis.claims import BadValues, Claim, GrowingLoss
from badbatch.engine.diagnosis.samples import is_behind
from badbatch.engine.fixes.fault import Fault, Proposal
from badbatch.engine.fixes.proposals import proposals
from badbatch.engine.sources import suggestions
from badbatch.engine.trials import Replays, Trials
from badbatch.replay.outcome import Link
from badbatch.replay.requests import FollowLeaf
from badbatch.search.search import Stopped

log = logging.getLogger(__name__)

MAX_FIXES = 6  # that are tried


@dataclass(frozen=True)
class Fix:
    proposal: Proposal
    effect: Effect | None  # None if no trial can apply it


@dataclass(frozen=True)
class Audited:
    """What the report may say. Whatever a stop cut short keeps its default, which says nothing."""

    diagnosis: Diagnosis
    upheld: Upheld
    chain: tuple[Link, ...] = ()  # from the source to the failing call
    fix: Fix | None = None
    is_complete: bool = False
    was_interrupted: bool = False


def audit(
    diagnosis: Diagnosis, replays: Replays, deadline: Deadline, culprit: Culprit | None
) -> Audited:
    shrunk, unaudited = diagnosis.shrunk, Upheld()
    found = Audited(diagnosis, unaudited)
    whole = Whole(diagnosis.facts, shrunk, shrunk.trials(Trials(replays, deadline.audit_is_over)))
    with contextlib.suppress(Stopped):
        if diagnosis.is_complete and shrunk.target.is_of_whole_batch:
            found = replace(found, upheld=_first_that_holds(diagnosis.source, whole))
            found = replace(found, chain=_chain(whole, found.upheld.source))
            found = replace(found, fix=_fix(whole, found.upheld, culprit))
        found = replace(found, is_complete=diagnosis.is_complete)
    upheld = _without_a_run(diagnosis) if found.upheld is unaudited else found.upheld
    return replace(found, upheld=upheld, was_interrupted=deadline.interrupted)


def _without_a_run(diagnosis: Diagnosis) -> Upheld:
    """Returns the claim if the first replay alone has shown it."""
    source = diagnosis.source
    if not (isinstance(source, BadValues) and source.verbatim):
        return Upheld(source if isinstance(source, GrowingLoss) else None)
    is_whole = diagnosis.shrunk.target.is_of_whole_batch
    return values.as_traced(diagnosis.facts, source) if is_whole else Upheld(source)


def _first_that_holds(source: Claim | None, whole: Whole) -> Upheld:
    """Tries the diagnosis's claim, then the later suggestions, and at last no claim at all."""
    later = (x for x in suggestions(whole.facts, whole.shrunk, whole.trials) if x != source)
    for claim in chain([source], later) if source else ():
        if upheld := check(whole, claim):
            return upheld
        log.debug("the whole batch refutes %s", type(claim).__name__)
    return with_faulty_rows(whole, None)


def _chain(whole: Whole, source: Claim | None) -> tuple[Link, ...]:
    if not isinstance(source, BadValues) or source.verbatim:
        return ()
    followed = whole.trials.run(whole.shrunk.plan, question=FollowLeaf(source.cells[0][0]))
    return followed.traced.chain if followed.traced else ()


def _fix(whole: Whole, upheld: Upheld, culprit: Culprit | None) -> Fix | None:
    culprit = culprit if is_behind(culprit, whole.facts, upheld.source) else None
    fault = Fault(whole.facts, upheld.source, upheld.offenders, upheld.repair, culprit)
    for proposal in islice(proposals(fault), MAX_FIXES):
        effects = []
        for effect in map(whole.after, proposal.changes):
            if not effect.is_gone or effect.is_echoed:
                log.debug("the whole batch refutes the fix `%s`", proposal.text)
                break
            effects.append(effect)
        else:
            return Fix(proposal, min(effects, key=lambda each: each.passes, default=None))
    return None

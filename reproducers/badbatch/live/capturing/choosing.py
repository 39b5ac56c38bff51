"""Chooses what a bundle's step is: one call of the model, or an excerpt of the user's statements.

The best step takes the loader's batch as it came, since the report can then name a sample. Among
equals, the shortest wins.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from badbatch.guards.violation import Violation
from badbatch.hooks.sites import is_users
from badbatch.live.capturing import rerun, suspects
from badbatch.live.capturing.blames import Blame, ModelCall, OwnStatements, Until
from badbatch.live.capturing.excerpts import bound_excerpts
from badbatch.live.capturing.passes import BackwardPass
from badbatch.live.capturing.recorder import Recorder
from badbatch.live.capturing.suspects import Suspect
from badbatch.live.samples.ties import untied_leaves
from badbatch.live.scopes import Scope, comes_from_tensors, raised_through, users_scopes

log = logging.getLogger(__name__)


def for_failure(recorder: Recorder, error: BaseException) -> list[Blame]:
    """Returns what to write for an error: the best step, and a plainer one in case that fails."""
    if suspects.is_late(recorder, error):
        recent = list(suspects.of_late_error(recorder))
        guilty = next(filter(rerun.breaks_a_rule_on_the_host, recent), None)
        return [guilty] if guilty else [*recent[-1:]]
    plain, best = suspects.of_error(recorder, error), None
    is_of_tensors = plain or comes_from_tensors(error)
    is_settled = recorder.enclosing or _is_whole(plain) or isinstance(error, torch.OutOfMemoryError)
    if is_of_tensors and not is_settled:
        frames = raised_through(error)
        inside = max((n + 1 for n, (x, _) in enumerate(frames) if recorder.step_in(x)), default=0)
        candidates = _candidates(recorder, plain, users_scopes(frames[inside:]), to_loss=False)
        best = next((x for x in candidates if isinstance(x, ModelCall) or _raises(x, error)), None)
    return [each for each in (best, None if best is plain else plain) if each]


@dataclass(frozen=True)
class Choice:
    blame: Blame | None = None  # it was seen to fail in the same way
    passes_again: bool = False  # no step does, and one was seen to run through its loss


def for_backward_pass(
    recorder: Recorder, backward: BackwardPass, violation: Violation | None
) -> Choice:
    """Looks for a step that breaks this rule, or else has a loss or a gradient that is not finite.

    A sharded model cannot be run again here. Its gradients may be another rank's doing, so only its
    loss counts, and the replay has the last word.
    """
    plain, scopes = backward.plain, [scope() for scope in backward.scopes]
    users = [each for each in scopes if is_users(each.code.co_filename)]
    # A library's statements are the step only where it calls a method of the model, not the model.
    others = _candidates(recorder, plain, [x for x in scopes if x not in users], to_loss=True)
    is_trusted = not (
        violation or backward.is_finite or rerun.can_run_alone(plain.step.state.model)
    )
    passes_again = False
    for each in itertools.chain(_candidates(recorder, plain, users, to_loss=True), [plain], others):
        blame = replace(each, until=Until.BACKWARD if violation else Until.FINITE_GRADIENTS)
        if is_trusted or _is_like(error := rerun.error_of(blame), violation):
            return Choice(blame)
        passes_again |= error is None and (isinstance(each, OwnStatements) or bool(each.loss))
    return Choice(None, passes_again)


def _is_like(error: Exception | None, violation: Violation | None) -> bool:
    if violation is None:
        return isinstance(error, FloatingPointError)
    return isinstance(error, Violation) and (error.kind, error.op) == (violation.kind, violation.op)


def _is_whole(plain: Suspect | None) -> bool:
    """Returns whether no excerpt can do better: it failed in backward, or in compiled code."""
    if not isinstance(plain, ModelCall):
        return False
    return plain.until is Until.BACKWARD or bool(plain.step.compiled_call and not plain.loss)


def _candidates(
    recorder: Recorder, plain: Suspect | None, scopes: Iterable[Scope], to_loss: bool
) -> Iterator[ModelCall | OwnStatements]:
    """Yields the likeliest steps first. `plain` is among them where it is the whole statement."""
    steps = [plain.step] if to_loss and plain and plain.step else []
    steps += [step for step in reversed(recorder.steps) if step not in steps]
    for scope in scopes:
        try:
            found = list(bound_excerpts(scope, to_loss))
        except Exception as error:  # such as a source file that has been edited since its import
            log.debug("no excerpt of %s: %r", scope.code.co_filename, error)
            continue
        blames: list[ModelCall | OwnStatements] = [
            OwnStatements(step, each) for each in found for step in steps
        ]
        if isinstance(plain, ModelCall) and found and found[0].only_calls(plain.step.state.model):
            blames.insert(0, plain)
        yield from sorted(
            blames, key=lambda x: (_redraws(x), untied_leaves(x.batch, recorder.batches))
        )


def _redraws(blame: ModelCall | OwnStatements) -> bool:
    return isinstance(blame, OwnStatements) and blame.excerpt.excerpt.redraws


def _raises(blame: OwnStatements, error: BaseException) -> bool:
    """Returns whether the excerpt raises the same kind of error at the same line."""
    if blame.excerpt.updates_weights:  # a rerun would spoil the weights that are to be saved
        return True
    if (again := rerun.error_of(blame)) is None:
        return False
    places = ((frame.f_code.co_filename, line) for frame, line in raised_through(again))
    is_alike = isinstance(again, Violation | type(error))
    return is_alike and (blame.excerpt.file, blame.excerpt.scope.line) in places

"""Chooses what a bundle's step is: one call of the model, or an excerpt of the user's statements.

The best step takes the loader's batch as it came, since the report can then name a sample. Among
equals, the shortest wins.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from badbatch.guards.violation import Violation
from badbatch.live.capturing import rerun
from badbatch.live.capturing.blame import Blame, comes_from_tensors, for_error
from badbatch.live.capturing.draft import Draft, scratch_folder
from badbatch.live.capturing.excerpt_step import excerpt_steps
from badbatch.live.capturing.recorder import Recorder
from badbatch.live.capturing.scopes import Scope, raised_through, users_scopes
from badbatch.live.capturing.ties import untied_leaves

log = logging.getLogger(__name__)


def for_failure(recorder: Recorder, error: BaseException) -> list[Blame]:
    """Returns what to write for an error: the best step, and a plainer one in case that fails."""
    plain = for_error(recorder, error)
    is_compiled = plain and plain.step and not plain.call and plain.step.compiled_call
    is_settled = recorder.enclosing or is_compiled or (plain and (plain.late or plain.backward))
    is_of_tensors = plain or comes_from_tensors(error)
    best = None
    if is_of_tensors and not (is_settled or isinstance(error, torch.OutOfMemoryError)):
        frames = raised_through(error)
        inside = max((n + 1 for n, (x, _) in enumerate(frames) if recorder.step_in(x)), default=0)
        with recorder.paused(), scratch_folder() as folder:
            candidates = _candidates(recorder, plain, users_scopes(frames[inside:]), to_loss=False)
            best = next((x for x in candidates if x is plain or _raises(x, error, folder)), None)
    return [each for each in (best, None if best is plain else plain) if each]


def for_non_finite(recorder: Recorder, plain: Blame, scopes: list[Scope]) -> Blame | None:
    """Returns a step that was seen to give a loss or a gradient that is not finite."""
    with recorder.paused(), scratch_folder() as folder:
        for each in (*_candidates(recorder, plain, scopes, to_loss=True), plain):
            blame = replace(each, backward=True, check_finite=True)
            if isinstance(_error_of(blame, folder), FloatingPointError):
                return blame
    return None


def _candidates(
    recorder: Recorder, plain: Blame | None, scopes: Iterable[Scope], to_loss: bool
) -> Iterator[Blame]:
    """Yields the likeliest steps first. `plain` is among them where it is the whole statement."""
    whole = plain.step if plain and (plain.call is None or plain.call.link) else None
    steps = [plain.step] if to_loss and plain else []
    steps += [step for step in reversed(recorder.steps) if step not in steps]
    for scope in scopes:
        try:
            found = list(excerpt_steps(scope, to_loss))
        except Exception as error:  # such as a source file that has been edited since its import
            log.debug("no excerpt of %s: %r", scope.code.co_filename, error)
            continue
        blames = [Blame(step, excerpt=each) for each in found for step in steps]
        if plain and whole and found and found[0].only_calls(whole.state.model):
            blames.insert(0, plain)
        yield from sorted(blames, key=lambda each: untied_leaves(each.batch, recorder.batches))


def _raises(blame: Blame, error: BaseException, folder: Path) -> bool:
    """Returns whether the excerpt raises the same kind of error at the same line."""
    assert blame.excerpt
    if blame.excerpt.updates_weights:  # a rerun would spoil the weights that are to be saved
        return True
    if (again := _error_of(blame, folder)) is None:
        return False
    places = ((frame.f_code.co_filename, line) for frame, line in raised_through(again))
    is_alike = isinstance(again, Violation | type(error))
    return is_alike and (blame.excerpt.file, blame.excerpt.scope.line) in places


def _error_of(blame: Blame, folder: Path) -> Exception | None:
    if blame.step is None or rerun.is_sharded(blame.step.state.model):
        return None
    try:
        keys = Draft(blame, folder, placed=rerun.stand_in).keys()
    except Exception as error:
        log.debug("a step cannot be put together: %r", error)
        return None
    return rerun.error_of(keys, blame.step)

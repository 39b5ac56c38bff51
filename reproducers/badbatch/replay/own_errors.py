"""Tells an error of badbatch's own code from one that only passed through it."""

import dis
import os
import traceback
from collections.abc import Iterator
from types import FrameType

from badbatch.bundle.user_code.pickling import globals_read
from badbatch.contract.failure import Failure
from badbatch.hooks.sites import is_ours, is_users
from badbatch.replay.outcome import Outcome, TracedFailure
from badbatch.secrets.patterns import was_masked

# Our hooks pass the user's calls on as `function(*args, **kwargs)`, and raise in torch's place.
_ON_THE_USERS_BEHALF = ("CALL_FUNCTION_EX", "RAISE_VARARGS", "RERAISE")
# It stands in for `open` and `os`, and fails on a bad argument as they do.
_FILE_FUNCTIONS = os.path.join("processes", "shadow_files.py")


def place_of_own(error: BaseException) -> str | None:
    """Returns the place in badbatch that went wrong, as "trace.py:31", or None if none did."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not is_ours(file := last.tb_frame.f_code.co_filename):
        return None
    if isinstance(error, OSError) or file.endswith(_FILE_FUNCTIONS):
        return None
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    if instruction in _ON_THE_USERS_BEHALF and not isinstance(error, AssertionError):
        return None
    return f"{os.path.basename(file)}:{last.tb_lineno}"


def outcome_of_own(error: Exception) -> Outcome:
    """Returns the outcome of a trial that raised outside the user's step."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if is_ours(frame.filename)][-1]
    place, name = f"{os.path.basename(ours.filename)}:{ours.lineno}", type(error).__name__
    raised = TracedFailure(Failure(name, message=str(error)), name, own_place=place)
    return Outcome(raised=raised, needs_restart=True)


def globals_behind(error: BaseException) -> frozenset[str]:
    """Returns the globals that are read by those of the user's functions that the error ended."""
    return frozenset(name for frame in _users_frames(error) for name in globals_read(frame.f_code))


def masked_behind(error: BaseException) -> str | None:
    """Returns a variable that one of those functions uses, and that holds a masked secret."""
    for frame in _users_frames(error):
        attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
        for scope in (frame.f_locals, frame.f_globals, attributes):
            for name in (*frame.f_code.co_varnames, *frame.f_code.co_names):
                if was_masked(name, scope.get(name)):
                    return name
    return None


def _users_frames(error: BaseException) -> Iterator[FrameType]:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return (frame for frame in frames if is_users(frame.f_code.co_filename))

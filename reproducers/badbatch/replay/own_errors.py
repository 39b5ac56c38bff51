"""Tells an error of badbatch's own code from one that only passed through it."""

import dis
import os
import traceback

from badbatch.failure import Failure
from badbatch.replay.outcome import Outcome, TracedFailure
from badbatch.sites import is_ours, is_users
from badbatch.user_code.pickling import globals_read

# Our hooks pass the user's calls on as `function(*args, **kwargs)`, and raise in torch's place.
_ON_THE_USERS_BEHALF = ("CALL_FUNCTION_EX", "RAISE_VARARGS", "RERAISE")


def place_of_own(error: BaseException) -> str | None:
    """Returns the place in badbatch that went wrong, as "trace.py:31", or None if none did."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not is_ours((code := last.tb_frame.f_code).co_filename):
        return None
    instruction = dis.opname[code.co_code[last.tb_lasti]]
    if instruction in _ON_THE_USERS_BEHALF and not isinstance(error, AssertionError):
        return None
    return f"{os.path.basename(code.co_filename)}:{last.tb_lineno}"


def outcome_of_own(error: Exception) -> Outcome:
    """Returns the outcome of a trial that raised outside the user's step."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if is_ours(frame.filename)][-1]
    place, name = f"{os.path.basename(ours.filename)}:{ours.lineno}", type(error).__name__
    raised = TracedFailure(Failure(name, message=str(error)), name, own_place=place)
    return Outcome(raised=raised, needs_restart=True)


def globals_behind(error: BaseException) -> frozenset[str]:
    """Returns the globals that are read by those of the user's functions that the error ended."""
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return frozenset(x for code in codes if is_users(code.co_filename) for x in globals_read(code))

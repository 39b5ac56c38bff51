"""`Problem`: an error in the form in which the service stores it and sends it over HTTP."""

from pydantic import BaseModel, ConfigDict

from badbatch.contract.errors import BadbatchError, BadInput

# Any other code means that the input is at fault, and is raised as `BadInput`, as in a local run.
_SERVICE_FAULTS = {
    "disk_full",
    "engine_died",
    "internal",
    "missing_piece",
    "no_replay",
    "not_ready",
    "sandbox_broken",
    "stalled",
    "stopped",
    "too_many_jobs",
    "transfer_failed",
    "worker_lost",
}


class Problem(BaseModel):
    """Why a request was refused, or why a job failed."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    code: str
    """A stable name for programs to test."""
    message: str
    remedy: str


def error_for(problem: Problem) -> BadbatchError:
    """Returns the exception that the client raises for a problem."""
    is_ours = problem.code in _SERVICE_FAULTS or problem.code.endswith("_limit")
    return (BadbatchError if is_ours else BadInput)(problem.code, problem.message, problem.remedy)

"""Says whether a replay found the failure that a log shows."""

from badbatch.contract.failure import Failure
from badbatch.cuda import error_texts
from badbatch.cuda.log import Log
from badbatch.guards.select import cuda_texts_of, rules_of, shown_by
from badbatch.guards.violation import Violation


def compare(log: Log, failure: Failure, violation: Violation | None) -> tuple[bool | None, str]:
    """Returns whether the log shows this failure (None if it does not say), and a sentence why."""
    if violation and log.asserts:
        if any(each.says(text) for each in log.asserts for text in cuda_texts_of(violation)):
            return True, "This failure matches the log: it raises the assert that the log shows."
        return False, f"This failure is not the log's, which asserts `{log.asserts[0].text}`."
    if violation and not (log.kinds or log.statuses):
        if log.frames and violation.line == log.users_line:
            return True, "This failure matches the log: it is on the line of the log's traceback."
    elif violation:
        if any(shown_by(log, rule) for rule in rules_of(violation)):
            return True, "This failure matches the log: it gives the error that the log shows."
        limit = violation.kind.is_limit
        if not limit and (not log.kinds or log.comes_late):
            return None, "This may be the log's failure, but the log has no assert to confirm it."
        return False, f"This failure is not the log's, which shows: {log.first_error}"
    elif error := log.first_error:
        if failure.kind in (error_texts.kind_of(error), error.partition(":")[0].rpartition(".")[2]):
            return True, "This failure matches the log: it is the same kind of error."
        return False, f"This failure is not the log's, which shows: {error}"
    return None, "The log says too little to tell whether this is the same failure."

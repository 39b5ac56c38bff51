"""Decides how the pytest file knows the failure, and what it needs in order to see it."""

import re
from collections.abc import Iterable
from dataclasses import replace

from badbatch.contract.failure import Failure, Kind
from badbatch.cuda import error_texts
from badbatch.engine.confirm import Confirmed
from badbatch.engine.diagnose import Diagnosis
from badbatch.engine.load import Job
from badbatch.engine.trials import Replays
from badbatch.guards.select import cuda_texts_of
from badbatch.guards.table import RULES
from badbatch.guards.violation import Violation
from badbatch.output.expectation import Expectation
from badbatch.replay.outcome import Outcome
from badbatch.replay.serving import NO_CACHING

LEAST_REPEATS = 20
CHILD_START_SECONDS = 10
_UNCHECKED = "CUDA does not check this, so only compute-sanitizer or chance shows it."


def expectation(job: Job, diagnosis: Diagnosis, replays: Replays) -> Expectation:
    found = _of_failure(job, diagnosis, replays.longest_timeout)
    if found.device == "cpu" and replays.launched_triton:
        return replace(found, isolate=True, environment={"TRITON_INTERPRET": "1"})
    if diagnosis.shrunk.conditions.uncached or found.may_pass == _UNCHECKED:
        return replace(found, environment={NO_CACHING: "1"})
    return found


def _of_failure(job: Job, diagnosis: Diagnosis, longest_timeout: float) -> Expectation:
    shrunk, confirmation = diagnosis.shrunk, diagnosis.confirmation
    on_gpu = Expectation(
        {},
        "",
        "cuda",
        isolate=True,
        repeats=max(LEAST_REPEATS, 2 * shrunk.conditions.repeats),
        timeout=4 * longest_timeout + CHILD_START_SECONDS,
        fixed=job.request.options.expect == "fixed",
    )
    if isinstance(confirmation, Confirmed):
        return _as_seen(confirmation.unguarded, job, on_gpu)
    if shrunk.target.traced is None:
        return _as_seen(shrunk.outcome, job, on_gpu)
    return _as_predicted(shrunk.target.traced.violation, job, on_gpu)


def _as_predicted(violation: Violation, job: Job, base: Expectation) -> Expectation:
    texts = (*error_texts.PREFIXES, *filter(None, cuda_texts_of(violation)))
    may_pass = None
    if not violation.cuda_text:
        may_pass = _UNCHECKED
    elif job.device.type == "cuda":
        may_pass = "This GPU accepts the call, and badbatch did not see it fail either."
    fields = {"message": _any_of(texts)}
    output = _any_of(filter(None, ("CUDA error", violation.cuda_text)))
    return replace(
        base,
        fields=fields,
        output=output,
        is_predicted=True,
        until=violation.until,
        may_pass=may_pass,
    )


def _as_seen(seen: Outcome, job: Job, base: Expectation) -> Expectation:
    assert seen.raised
    failure, is_hang = seen.raised.failure, seen.raised.failure.kind == Kind.HANG
    fields = {"error": seen.raised.type, "message": ""}
    output = _first_line_pattern(failure.message)
    if failure.op != seen.raised.type and not is_hang:  # an exception, and no signal
        fields["message"] = _first_line_pattern(failure.message)
        fields |= {} if failure.module is None else {"module": failure.module}
        if failure.kills_context:  # its type and its wording differ between releases
            del fields["error"]
            error, failed = _device_error_patterns(failure)
            fields["message"], output = (
                f"{error}(?s:.*){failed}" if failed else error,
                failed or error,
            )
    # Backend flags are set for the whole process, and must not reach the user's other tests.
    isolate = job.device.type != "cpu" or seen.needs_restart or bool(job.bundle.step.backends)
    timeout = seen.seconds + CHILD_START_SECONDS if is_hang else base.timeout
    return replace(
        base, fields=fields, output=output, device=job.device.type, isolate=isolate, timeout=timeout
    )


def _device_error_patterns(failure: Failure) -> tuple[str, str | None]:
    """Matches the CUDA error; and the assert, in any wording that its operator has had."""
    error = _first_line_pattern(failure.message.partition("\n")[0].rpartition(": ")[2])
    if (condition := error_texts.failed_assert(failure.message)) is None:
        return error, None
    rules = (rule for rule in RULES if condition in rule.cuda_texts)
    conditions = [condition, *(text for rule in rules for text in rule.cuda_texts)]
    return error, f"Assertion `(?:{_any_of(conditions)})` failed"


def _first_line_pattern(message: str) -> str:
    """Matches the first line of `message` with any numbers, paths and masked secrets in it."""
    first = next(iter(message.strip().splitlines()), "")[:200]
    first = "".join(first.partition("out of memory")[:2])  # the rest describes that very moment
    number = r"0x[0-9a-f]+|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
    pieces = re.split(rf"(?<!\S)/[^\s,]+|{number}|\ufffd+|\*{{3,}}", first)
    return r"\S+".join(map(_escaped, pieces))


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(_escaped, dict.fromkeys(texts)))


def _escaped(text: str) -> str:
    return re.sub(r"[][(){}.*+?^$|\\]", r"\\\g<0>", text)  # `re.escape` also marks spaces and `&`

"""Decides how the pytest file knows the failure, and what it needs in order to see it."""

import re
import signal
from collections.abc import Iterable
from dataclasses import replace

from badbatch.contract.failure import Kind
from badbatch.cuda import error_texts
from badbatch.engine.confirm import Confirmed
from badbatch.engine.diagnose import Diagnosis
from badbatch.engine.load import Job
from badbatch.engine.trials import Replays
from badbatch.guards.table import RULES
from badbatch.guards.violation import Violation
from badbatch.output.pytest_file.expectation import Expectation
from badbatch.replay.outcome import Outcome
from badbatch.replay.serving import NO_CACHING

LEAST_REPEATS = 20
SETUP_SECONDS = 10  # that a test may take beyond its step
_UNCHECKED = "CUDA does not check this, so only compute-sanitizer or chance shows it."


def expectation(job: Job, diagnosis: Diagnosis, replays: Replays) -> Expectation:
    found = _of_failure(job, diagnosis)
    if found.device == "cpu" and replays.launched_triton:
        return replace(found, isolate=True, environment={"TRITON_INTERPRET": "1"})
    if diagnosis.shrunk.conditions.uncached or found.may_pass == _UNCHECKED:
        return replace(found, environment={NO_CACHING: "1"})
    return found


def _of_failure(job: Job, diagnosis: Diagnosis) -> Expectation:
    shrunk, confirmation = diagnosis.shrunk, diagnosis.confirmation
    repeats = max(LEAST_REPEATS, 2 * shrunk.conditions.repeats) if shrunk.rate < 1 else 1
    on_gpu = Expectation("", "cuda", True, repeats, fixed=job.request.options.expect == "fixed")
    if isinstance(confirmation, Confirmed):
        return _as_seen(confirmation.unguarded, job, on_gpu)
    if shrunk.target.traced is None:
        return _as_seen(shrunk.outcome, job, on_gpu)
    return _as_predicted(shrunk.target.traced.violation, job, on_gpu)


def _as_predicted(violation: Violation, job: Job, base: Expectation) -> Expectation:
    may_pass = None
    if not violation.cuda_text:
        may_pass = _UNCHECKED
    elif job.device.type == "cuda":
        may_pass = "This GPU accepts the call, and badbatch did not see it fail either."
    pattern = _any_of(filter(None, ("CUDA error", violation.cuda_text)))
    return replace(
        base, pattern=pattern, is_predicted=True, until=violation.until, may_pass=may_pass
    )


def _as_seen(seen: Outcome, job: Job, base: Expectation) -> Expectation:
    assert seen.raised
    failure, kind = seen.raised.failure, seen.raised.type
    # Backend flags are set for the whole process, and must not reach the user's other tests.
    isolate = job.device.type != "cpu" or seen.needs_restart or bool(job.bundle.step.backends)
    base = replace(base, device=job.device.type, isolate=isolate, error=kind)
    if failure.kind == Kind.HANG:
        return replace(base, pattern=r"Timeout \(", hang_seconds=seen.seconds + SETUP_SECONDS)
    if failure.op == kind:  # the process died, as of "SIGABRT" or with "exit status 3"
        status = f"exit status {-signal.Signals[kind]}" if kind.startswith("SIG") else kind
        return replace(base, pattern=_escaped(f"{status}."))
    if not failure.kills_context:
        unworded = _escaped(kind) if isolate else ""
        return replace(base, pattern=_first_line_pattern(failure.message) or unworded)
    if (condition := error_texts.failed_assert(failure.message)) is None:
        error = failure.message.partition("\n")[0].rpartition(": ")[2]
        return replace(base, pattern=_first_line_pattern(error), is_late=base.device == "cuda")
    rules = (rule for rule in RULES if condition in rule.cuda_texts)
    wordings = [condition, *(text for rule in rules for text in rule.cuda_texts)]  # of any release
    return replace(base, pattern=f"Assertion `(?:{_any_of(wordings)})` failed")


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

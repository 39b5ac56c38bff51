"""What an error log says by itself, and whether a replay found the failure that it shows."""

from collections.abc import Iterator

from badbatch import cuda_errors
from badbatch.failure import Failure, Kind
from badbatch.guards.select import cuda_texts_of, rules_of, shown_by
from badbatch.guards.table import RULES, Rule
from badbatch.guards.violation import Violation
from badbatch.log import Assert, Frame, Log

Row = tuple[str, str]  # a label and its text

MAX_ASSERTS = 3


def explain(log: Log) -> list[Row]:
    """Returns what the log means, as labelled lines. There are none if it shows no error."""
    if not (log.errors or log.asserts or log.statuses):
        return []
    rows = [("Error", _first_error(log) or "a kernel's assert failed")]
    rows += _suspects(log)
    rows += _bystanders(log)
    run = "badbatch run SCRIPT [ARGS...]"
    return [
        *rows,
        ("Next", f"{run}  catches the failing batch, shrinks it and names the value"),
        ("Or", "badbatch shrink BUNDLE --log LOG  if you have saved the model and the batch"),
    ]


def compare(log: Log, failure: Failure, violation: Violation | None) -> tuple[bool | None, str]:
    """Returns whether the log shows this failure (None if it does not say), and a sentence why."""
    if violation and log.asserts:
        if any(each.text in cuda_texts_of(violation) for each in log.asserts):
            return True, "This failure matches the log: it raises the assert that the log shows."
        return False, f"This failure is not the log's, which asserts `{log.asserts[0].text}`."
    if violation and not (log.kinds or log.statuses):
        if log.frames and violation.line == _place(_users_frame(log)):
            return True, "This failure matches the log: it is on the line of the log's traceback."
    elif violation:
        if any(shown_by(log, rule) for rule in rules_of(violation)):
            return True, "This failure matches the log: it gives the error that the log shows."
        limit = violation.kind.is_limit
        if not limit and (not log.kinds or _comes_late(log)):
            return None, "This failure may be the log's, which has no assert line to tell by."
        return False, f"This failure is not the log's, which shows: {_first_error(log)}"
    elif error := _first_error(log):
        if failure.kind in (cuda_errors.kind_of(error), error.partition(":")[0].rpartition(".")[2]):
            return True, "This failure matches the log: it is the same kind of error."
        return False, f"This failure is not the log's, which shows: {error}"
    return None, "The log does not show whether this is the failure that it saw."


def _suspects(log: Log) -> Iterator[Row]:
    for each in log.asserts[:MAX_ASSERTS]:
        yield "Assert", (each.text or "(no text)") + (f", in {each.file}" if each.file else "")
        yield from _listed(_asserting(each)) or [("Meaning", _unknown_assert(each))]
    if log.asserts:
        return
    possible = [x for x in RULES if shown_by(log, x) and (x.until is None or log.since < x.until)]
    named = [rule for rule in possible if set(rule.files) & set(log.files)]
    yield "Meaning", _meaning(log)
    if cuda_errors.ILLEGAL_ACCESS in log.cuda_errors:
        possible += [x for x in RULES if not x.cuda_texts and x.files and x not in possible]
    yield from _listed(named or possible)


def _meaning(log: Log) -> str:
    if Kind.DEVICE_ASSERT in log.kinds:
        return (
            "A kernel refused a value: most often an id past the end of an nn.Embedding, or a "
            "label past the number of classes. The line that says which goes to standard error, "
            "and is not in this log: a notebook shows it only in its terminal."
        )
    if Kind.LAUNCH_LIMIT in log.kinds:
        return "A kernel's grid did not fit: a size is past a limit, or is 0. No value is at fault."
    if Kind.OUT_OF_MEMORY in log.kinds:
        return "The step needs more memory than is free. Shrinking finds the size at which it does."
    if log.kinds:
        return (
            "A kernel failed with no check of its own: a custom one, or one that trusts an index."
        )
    if log.statuses:
        return "Either an earlier kernel failed, or the library found no memory to start with."
    return "This is no error of a CUDA kernel, so its message and traceback can be trusted."


def _asserting(found: Assert) -> list[Rule]:
    # A file is no reason to drop a rule: one operator takes different kernels by size and release.
    return [rule for rule in RULES if found.text in rule.cuda_texts]


def _unknown_assert(found: Assert) -> str:
    if found.text.startswith("index out of bounds:"):
        return "A kernel of torch.compile met an index out of range, as in a lookup or a gather."
    return "No rule knows this assert. It may be a custom kernel's, and shrinking still applies."


def _listed(rules: list[Rule]) -> list[Row]:
    """Returns two lines for each precondition: what raises the error, and unless what holds."""
    groups: dict[tuple[str, str], list[Rule]] = {}
    for rule in rules:
        release = f" (before PyTorch {rule.until[0]}.{rule.until[1]})" if rule.until else ""
        groups.setdefault((rule.precondition, release), []).append(rule)
    rows = []
    for (precondition, release), group in groups.items():
        layers = dict.fromkeys(name for rule in group for name in rule.reached_by)
        operators = dict.fromkeys(name for rule in group for name in rule.operators)
        rows.append(("Raised by", f"{', '.join(layers)} [aten: {', '.join(operators)}]{release}"))
        rows.append(("  unless", precondition))
    return rows


def _bystanders(log: Log) -> Iterator[Row]:
    late = bool(log.asserts or log.statuses or _comes_late(log))
    for status in log.statuses[:1]:
        asserted = log.asserts or Kind.DEVICE_ASSERT in log.kinds
        how = "is a bystander" if asserted else "may be a bystander"
        yield "Status", f"{status} {how}: the first library call after an assert reports its own."
    if not log.frames:
        return
    place = _place(_users_frame(log))
    if not late:
        yield "Traceback", f"{place} is the guilty line: this error is raised where it happens."
    elif log.statuses:
        yield "Traceback", f"{place} is likely a bystander: the guilty kernel ran before it."
    elif log.since >= (2, 0) and not log.warns_of_delay:
        # Since then the warning is left out only when launches block.
        yield "Traceback", f"{place} is likely the guilty line: the launches seem to have blocked."
    else:
        yield "Traceback", f"{place} may be a bystander: CUDA reports this at a later call."


def _comes_late(log: Log) -> bool:
    return any(kind.kills_context for kind in log.kinds)


def _first_error(log: Log) -> str | None:
    return (
        next(filter(cuda_errors.kind_of, log.errors), None)
        or log.last_line
        or next(iter(log.errors), None)
    )


def _users_frame(log: Log) -> Frame:
    own = (frame for frame in reversed(log.frames) if "-packages" not in frame.file)
    return next(own, log.frames[-1])


def _place(frame: Frame) -> str:
    name = frame.file.replace("\\", "/").rpartition("/")[2]  # the log may be from Windows
    return f"{name}:{frame.line}"

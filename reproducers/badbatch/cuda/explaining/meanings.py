"""Says what raised a log's error, as far as the log shows it."""

import re
from collections.abc import Iterator, Sequence

from badbatch.contract.failure import Kind
from badbatch.cuda import error_texts
from badbatch.cuda.explaining.known_rules import KnownRule, known_rules, refused_on_cpu
from badbatch.cuda.explaining.libraries import callee_of, library_of, package_of
from badbatch.cuda.log import Assert, Frame, Log
from badbatch.cuda.log_tools import InvalidAccess

Row = tuple[str, str]  # a label and its text

MAX_ASSERTS = 3
_NAN_GRADIENT = re.compile(r"Function '(\w+?)Backward\d*' returned nan")
_ABOUT_NAN = re.compile(r"\b(nans?|non-finite|not finite)\b|Expected parameter .* constraint", re.I)
_EXTENSION = re.compile(
    r"(?<![a-z])(ext|extension|cuda|cpp|_C|ops|backend|kernels?|lib)(?![a-z]).*\."
)
_INDUCTOR = re.compile(r"index out of bounds: (?:0 <= )?.*< (\w{1,19}?)L?\b")


def meanings(log: Log) -> Iterator[Row]:
    if bounds := log.bounds:
        text = (
            f"An embedding table of FBGEMM got the id {bounds.index}, and has {bounds.rows} rows. "
            f"That is table {bounds.table}, in row {bounds.row} of the batch."
        )
        if bounds.goes_on:
            text += " It looked up id 0 instead, and went on."
        yield "Meaning", text
    for each in log.asserts[:MAX_ASSERTS]:
        yield "Assert", (each.text or "(no text)") + (f", in {each.file}" if each.file else "")
        # A file is no reason to drop a rule: an operator takes other kernels by size and release.
        asserting = [rule for rule in known_rules() if any(map(each.says, rule.cuda_texts))]
        yield from _listed(asserting) or _unknown_assert(each)
    if log.asserts or log.bounds:
        return
    if log.access:
        yield from _sanitized(log, log.access)
        return
    if not log.is_of_device and (rows := [*_of_host(log)]):
        yield from rows
        return
    if log.shows(error_texts.MISALIGNED):
        yield from _misaligned(log)
        return
    if Kind.ILLEGAL_MEMORY_ACCESS in log.kinds:
        yield from _illegal_access(log)
        return
    possible = [
        rule
        for rule in known_rules()
        if any(map(log.shows, rule.cuda_texts)) and (not rule.until or [*log.since] < rule.until)
    ]
    named = [rule for rule in possible if set(rule.files) & set(log.files)]
    fitting, extension = named or _in_traceback(log, possible), _in_extension(log)
    listed = _listed(fitting or ([] if extension else possible))
    yield "Meaning", _meaning(log) or (_UNSUPPORTED if listed else _NOT_KNOWN)
    yield from listed or extension or _in_library(log)


_UNSUPPORTED = "The call was refused. A size or a value that breaks one of these would do that."
_OUT_OF_BOUNDS = "A kernel read or wrote outside its tensors. Nothing checked the address first."
_MISALIGNED = (
    "A kernel read or wrote several values at once, at a misaligned address: no multiple of their "
    "size. A view that starts at an odd offset does that, and its `.clone()` does not."
)
_POLES = (
    (
        ("sqrt", "pow", "rsqrt", "std"),
        " A root has no gradient at 0: add a small epsilon under it.",
    ),
    (("log", "log2", "log10"), " A logarithm has no gradient at 0: add a small epsilon inside it."),
    (("div", "reciprocal"), " Look for a divisor of 0."),
    (("acos", "asin"), " It has no gradient at -1 and 1: clamp its argument to just inside them."),
    (("ctc_loss", "cudnn_ctc_loss"), " Look for a clip that is too short for its transcript."),
)
_NOT_KNOWN = "This message is not known to badbatch, so the log does not show its cause."


def _meaning(log: Log) -> str | None:
    if Kind.DEVICE_ASSERT in log.kinds:
        where = "" if log.by_nccl or log.rank is not None else ": a notebook hides it"
        return (
            "A kernel refused a value: most often an id past the end of an nn.Embedding, or a "
            "label past the number of classes. The assert that says which goes to standard error, "
            f"and is not in this log{where}."
        )
    if Kind.LAUNCH_LIMIT in log.kinds:
        return "A kernel's grid did not fit: a size is past a limit, or is 0. No value is at fault."
    if Kind.OUT_OF_MEMORY in log.kinds:
        return "The step needs more memory than is free. Shrinking finds the size at which it does."
    if log.shows(error_texts.BAD_MEMORY):
        return "The GPU's memory is faulty. The batch has no part in that."
    if log.kinds:
        return (
            "A kernel failed with no check of its own, or the GPU did. The log does not say which."
        )
    if log.statuses:
        return "Either an earlier kernel failed, or the library found no memory to start with."
    if log.timed_out:
        return "A collective timed out, because some rank never reached it."
    return None


def _of_host(log: Log) -> Iterator[Row]:
    """Explains an error of the CPU, or a NaN."""
    error = log.first_error or ""
    if found := _NAN_GRADIENT.search(error):
        operator = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", found[1]).lower()
        why = next((text for names, text in _POLES if operator in names), "")
        yield "Meaning", f"The backward of {operator} made a NaN, and anomaly mode stopped it.{why}"
    elif rules := refused_on_cpu(error):
        text = "A value is out of range, and the CPU has refused it."
        yield "Meaning", f"{text} On a GPU, such a value in a tensor ends in a device-side assert."
        yield from _listed(_in_traceback(log, rules) or rules)
    elif (log.not_finite and not log.errors) or _ABOUT_NAN.search(error):
        text = (
            "A value has become NaN or infinite, and the log does not show where. The usual causes "
            "are a NaN in one sample, an empty mask, a root or a logarithm of 0, an overflow in "
            "float16, and too high a learning rate."
        )
        yield "Meaning", text


def _sanitized(log: Log, access: InvalidAccess) -> Iterator[Row]:
    yield "Meaning", _MISALIGNED if access.fault == "misaligned" else _OUT_OF_BOUNDS
    kernel, line = access.kernel or "a kernel", f" at {access.line}" if access.line else ""
    yield "Kernel", f"compute-sanitizer saw the {access.what} in {kernel}{line}."
    if library := library_of(Frame(access.line or "", 0, kernel)):
        is_bounds = access.fault != "misaligned"
        yield "", f"That is {library.name}." + (f" {library.causes}" if is_bounds else "")


def _in_extension(log: Log) -> list[Row]:
    """Names the extension that a launch error's traceback ends in, if it ends in one.

    A launch error is raised where it happens, so PyTorch's limits say nothing of this call.
    """
    frame = log.frames[-1] if log.frames and Kind.LAUNCH_LIMIT in log.kinds else None
    callee = callee_of(frame) if frame and frame.code and package_of(frame) != "torch" else None
    if not (callee and _EXTENSION.search(callee)) or callee.startswith("torch.cuda"):
        return []
    text = f"The traceback ends in {callee}, which is no operator of PyTorch."
    return [("Kernel", f"{text} Look at how it computes its grid, above all for an empty input.")]


def _misaligned(log: Log) -> Iterator[Row]:
    yield "Meaning", _MISALIGNED
    aligned = [x for x in known_rules() if error_texts.MISALIGNED in x.cuda_texts]
    yield from _in_library(log) or _listed(_in_traceback(log, aligned))


def _illegal_access(log: Log) -> Iterator[Row]:
    yield "Meaning", _OUT_OF_BOUNDS
    illegal = error_texts.ILLEGAL_ACCESS
    unchecked = [x for x in known_rules() if not x.cuda_texts or illegal in x.cuda_texts]
    fitting = _in_library(log) or _listed(_in_traceback(log, unchecked))
    hint = (
        "The traceback shows no call that is known" if log.frames else "No traceback shows a call"
    )
    yield from fitting or [("Kernel", f"{hint} to do that, so which one did is not known.")]


def _in_library(log: Log) -> list[Row]:
    """Names the known library that the traceback ends in, with its usual causes.

    Only the innermost frames count. An outer one is in every traceback of that script.
    """
    frames = [each for each in log.frames if package_of(each) not in ("torch", "triton")][-1:]
    frame = next(filter(library_of, [*frames, *log.frames[-1:]]), None)
    if not (frame and (library := library_of(frame)) and log.is_of_device):
        return []
    call = " of ".join(filter(None, [callee_of(frame), package_of(frame)]))
    return [
        ("Kernel", f"The traceback ends in {library.name}: {call}."),
        ("  if so", library.causes),
    ]


def _in_traceback(log: Log, rules: Sequence[KnownRule]) -> list[KnownRule]:
    """Returns the rules whose operator the last call of the traceback names."""
    words = {x for frame in log.frames[-1:] for x in re.findall(r"\w+", frame.code)}
    return [
        rule
        for rule in rules
        if any(re.sub(r"^_|\..*|_forward$", "", name) in words for name in rule.operators)
    ]


def _unknown_assert(found: Assert) -> list[Row]:
    if limit := _INDUCTOR.match(found.text):
        size = f"0 to {int(limit[1]) - 1}" if limit[1].isdecimal() else "a size that varies"
        text = f"A kernel of torch.compile got an index outside {size}, as in a lookup or a gather."
        if limit[1].isdecimal():
            text += f" Look for a table or a dimension of {limit[1]}."
        return [("Meaning", text)]
    if in_file := [
        rule for rule in known_rules() if str(found.file).replace(".hip", ".cu") in rule.files
    ]:
        return [("Meaning", "This text is not known, but its file is."), *_listed(in_file)]
    return [("Meaning", "No rule knows this assert, so its cause is not known.")]


def _listed(rules: Sequence[KnownRule]) -> list[Row]:
    """Returns two lines for each precondition: what raises the error, and unless what holds."""
    groups: dict[tuple[str, str], list[KnownRule]] = {}
    for rule in rules:
        release = f" (before PyTorch {rule.until[0]}.{rule.until[1]})" if rule.until else ""
        groups.setdefault((rule.precondition, release), []).append(rule)
    rows = []
    for (precondition, release), group in groups.items():
        layers = dict.fromkeys(name for rule in group for name in rule.reached_by)
        operators = dict.fromkeys(x.partition(".")[0] for rule in group for x in rule.operators)
        rows.append(("Raised by", f"{', '.join(layers)} [{', '.join(operators)}]{release}"))
        rows.append(("  unless", precondition))
    return rows

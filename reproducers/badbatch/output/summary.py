"""Words a report as labelled lines of plain text, for the terminal, Markdown and HTML."""

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from badbatch.contract.report import KeptAxis, Offenders, Report, Sample
from badbatch.contract.sample_names import source_name
from badbatch.output.results.files import RESULT_FILES, TEST_FILE

MAX_LISTED = 8


def headline(report: Report) -> str:
    return {
        "shrunk": "Cause",
        "not_reproduced": "Not reproduced",
        "too_flaky": "Too flaky",
    }[report.outcome]


def lines(report: Report) -> Iterator[tuple[str, str]]:
    if report.failure:
        yield "Where", report.failure.place
    if report.call:
        yield "Call", f"in the smallest batch, {report.call}"
    if report.sanitizer:
        yield "Sanitizer", report.sanitizer
    if report.samples:
        label = "Samples" if len(report.samples) > 1 else "Sample"
        yield label, listed(map(sample, report.samples), "; ")
    if text := next((each.text for each in report.samples if each.text), None):
        yield "Text", text
    if made_by := next((each.made_by for each in report.samples if each.made_by), None):
        yield "Made by", made_by
    if report.chain:
        yield "Through", " -> ".join(report.chain)
    if fix := likely_fix(report):
        yield "Likely fix", fix
    if report.offenders:
        yield "Whole batch", offenders(report.offenders)
    if report.control:
        yield "Control", report.control
    if report.rate is not None:
        yield "Rate", f"fails on about {report.rate:.0%} of runs, and no seed controls which"
    if report.outcome == "shrunk":
        yield "Evidence", evidence(report)
        size = f"{report.elements.before:,} -> {counted(report.elements.after, 'element')}"
        yield "Size", size + (", minimal" if report.minimal else ", not shown to be minimal")
        if report.axes:
            yield "Kept", listed(map(kept, report.axes), "; ")
    replays = f"{counted(report.trials, 'trial')}, {counted(report.checks, 'check')}"
    yield "Cost", f"{replays}, {counted(report.restarts, 'restart')}, {report.seconds:.1f} s"


def remarks(report: Report) -> Iterator[tuple[str, str]]:
    """Yields the notes and the other failures, the most useful first."""
    yield from (("Note", note) for note in report.notes)
    yield from (("Also", f"{x.place}: {x.message}"[:160]) for x in report.other_failures[:2])


def next_steps(report: Report, out: Path | None) -> Iterator[tuple[str, str]]:
    """Yields the files and the command to run next, if the report has a folder."""
    if out is not None:
        yield "Files", f"{out}/: {', '.join(x for x in RESULT_FILES if (out / x).exists())}"
        if report.test_verified:
            if report.test_expects:
                yield "The test", meaning(report)
            yield "Next", f"pytest {shlex.quote(str(out / TEST_FILE))}"


def meaning(report: Report) -> str:
    """Says what a pass of the pytest file means, and which fixes it cannot see."""
    if report.test_expects != "fixed":
        return "passes while the failure is there"
    gone = "passes once the failure is gone"
    if report.test_builds is None:
        return f"{gone}. It runs the saved model, so it cannot see a fix in `__init__` or a config"
    if "=" in report.test_builds:
        name = report.test_builds.partition("(")[0]
        return (
            f"{gone}. It cannot see a fix to the arguments of {name}: change them in the test too"
        )
    return gone


def likely_fix(report: Report) -> str | None:
    result = "the step then passes" if report.fix_tested else report.fix_falls_short
    which = " each" if " or " in (report.fix_kind or "") else ""
    tried = f"Tried{which}: {result}." if result else "Not tried."
    return report.likely_fix and f"{report.likely_fix} {tried}"


def offenders(found: Offenders) -> str:
    rows = f"{'rows' if len(found.rows) > 1 else 'row'} {listed(found.rows)}"
    rows += f" (if rows are {found.guessed_rows})" if found.guessed_rows else ""
    if not found.count:
        return f"the fault is in {rows}"
    values = f"{'at least ' if found.complete is False else ''}{counted(found.count, 'value')}"
    return f"{values} at fault, in {rows}" if found.rows else f"{values} at fault"


def sample(found: Sample) -> str:
    keys = "".join(f", {name}: {value}" for name, value in found.keys.items())
    index = "" if found.index is None else f"index {found.index}, "
    source = f", from {source_name(found.source)}" if found.source else ""
    return f"{index}in row {found.row} of the batch{keys}{source}"


def evidence(report: Report) -> str:
    if report.evidence == "observed":
        return f"It was observed on {report.device}, with badbatch's own checks off."
    if report.evidence is None:
        return "It was not confirmed with badbatch's own checks off."
    if report.device == "cpu":
        return "It fails only on CUDA. That was predicted on a CPU, and has not been run on a GPU."
    return f"It was predicted by a rule, and {report.device} does not refuse it."


def kept(axis: KeptAxis) -> str:
    spans = (str(start) if stop == start + 1 else f"{start}:{stop}" for start, stop in axis.kept)
    return f"{axis.name} [{listed(spans)}] of {axis.size}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[object], separator: str = ", ") -> str:
    texts = list(map(str, items))
    return separator.join([*texts[:MAX_LISTED], "..."] if len(texts) > MAX_LISTED else texts)

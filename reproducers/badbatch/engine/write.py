"""Stage 6: writes the result files. The pytest file is run before it is handed out."""

import os
import shutil
import tempfile
import textwrap
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from badbatch.axes.cut import cut
from badbatch.emit import summary
from badbatch.emit.reproducer import MODEL_TEST, OPERATOR_TEST, STILL_FAILS, Reproducer
from badbatch.engine.deadline import Deadline
from badbatch.engine.diagnose import Diagnosis
from badbatch.engine.expectation import expectation
from badbatch.engine.reporting import Analysis, report_of
from badbatch.engine.result_files import write_minimal, write_reports
from badbatch.engine.tester import Results, Tester
from badbatch.report import MINIMAL_BUNDLE, TEST_FILE, Report
from badbatch.search.search import Stopped
from badbatch.user_code.sources import imported_sources

MAX_FILE_BYTES = 3 << 20  # a megabyte each of weights, values and code


def write(
    analysis: Analysis, tester: Tester, scratch: Path, deadline: Deadline, started: float
) -> Report:
    """`started` is when the job began, by `time.monotonic`."""
    report = report_of(analysis)
    if isinstance(diagnosis := analysis.result, Diagnosis):
        reproducers = _reproducers(analysis, diagnosis, report)
        problem = _write_tested(analysis, diagnosis, reproducers, tester, scratch, deadline)
        notes = [*report.notes, problem] if problem else report.notes
        expect = analysis.job.request.options.expect
        tested = {"test_verified": not problem, "test_expects": expect, "notes": notes}
        report = report.model_copy(update=tested)
    report = report.model_copy(update={"seconds": round(time.monotonic() - started, 3)})
    write_reports(report, Path(analysis.job.request.out))
    return report


def _write_tested(
    analysis: Analysis,
    diagnosis: Diagnosis,
    reproducers: Iterator[Reproducer],
    tester: Tester,
    scratch: Path,
    deadline: Deadline,
) -> str | None:
    """Writes the first reproducer that does as expected. Returns why, if none does."""
    job, complaint = analysis.job, ""
    out, fixed = Path(job.request.out), job.request.options.expect == "fixed"
    for number, reproducer in enumerate(reproducers):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        (folder / TEST_FILE).write_text(reproducer.render(), encoding="utf-8")
        if reproducer.packed:
            tester.start(folder, job.device.visible)  # it runs while minimal.pt is written
        if not number:
            shutil.copyfile(folder / TEST_FILE, out / TEST_FILE)
            write_minimal(job, diagnosis)
        if not reproducer.packed:
            _link(out / MINIMAL_BUNDLE, folder / MINIMAL_BUNDLE)
            tester.start(folder, job.device.visible)
        try:
            results = tester.results(deadline.all_is_over)
        except Stopped:
            return "The job was stopped before the pytest file had run."
        if set(results.statuses.values()) == {"SKIPPED"}:
            return "The tests skip here, and say what they need to fail."
        if _is_as_expected(results, fixed):
            shutil.copyfile(folder / TEST_FILE, out / TEST_FILE)
            return None
        complaint = complaint or results.last_words()
    return f"The pytest file did not do as expected here: {complaint}"


def _reproducers(analysis: Analysis, diagnosis: Diagnosis, report: Report) -> Iterator[Reproducer]:
    """Yields the most useful file first, then plainer ones in case it does not reproduce."""
    replays, described, redaction = analysis.replays, diagnosis.described, diagnosis.redaction
    best = Reproducer(
        _heading(report),
        expectation(analysis.job, diagnosis, replays.longest_timeout),
        redaction.bundle if redaction else analysis.job.bundle,
        redaction.batch if redaction else cut(diagnosis.shrunk.layout.root, diagnosis.zeroed),
        diagnosis.packed,
        diagnosis.shrunk.conditions.seed,
        described.sources or imported_sources(),  # a process that died sent none
        described.call,
        replays.redirected,
        replays.written_for_cpu,
    )
    if best.packed and len(best.render()) > MAX_FILE_BYTES:
        best = replace(best, packed=None)
    yield best
    if best.call:
        yield replace(best, call=None)
    if best.packed:
        yield replace(best, call=None, packed=None)


def _is_as_expected(results: Results, fixed: bool) -> bool:
    wanted = {OPERATOR_TEST: "PASSED", MODEL_TEST: "FAILED" if fixed else "PASSED"}
    agrees = all(status == wanted[name] for name, status in results.statuses.items())
    return (
        agrees and MODEL_TEST in results.statuses and (STILL_FAILS in results.output or not fixed)
    )


def _heading(report: Report) -> str:
    assert report.failure
    paragraphs = [
        report.cause,
        f"The failure is {report.failure.place}, under torch {torch.__version__}. "
        f"{summary.evidence(report)} Weights and values that made no difference are zeros.",
        summary.likely_fix(report),
        "Written by badbatch. Run it with `pytest`.",
    ]
    filled = (textwrap.fill(each, 96, break_long_words=False) for each in paragraphs if each)
    return "\n\n".join(filled)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)

"""Writes `minimal.pt` and the pytest file, and runs that file before it is handed out."""

import os
import re
import shutil
import tempfile
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from badbatch.axes.cut import Plan, cut
from badbatch.bundle import saving
from badbatch.bundle.bundle import Bundle
from badbatch.diagnosis.logs import cuda_texts_of
from badbatch.emit import summary
from badbatch.emit.reproducer import (
    MODEL_TEST,
    OPERATOR_TEST,
    STILL_FAILS,
    Expectation,
    Reproducer,
    message_pattern,
)
from badbatch.engine.reduction import Reduction
from badbatch.engine.tester import Results, Tester
from badbatch.failure import Failure
from badbatch.guards.table import RULES
from badbatch.replay.device import STICKY, Device, failed_assert
from badbatch.replay.outcome import Outcome
from badbatch.report import MINIMAL_BUNDLE, TEST_FILE, Report
from badbatch.search.search import Stopped
from badbatch.step.placement import Placement, tensors_in
from badbatch.user_code.sources import imported_sources

LEAST_REPEATS = 20
CHILD_START_SECONDS = 10
MAX_FILE_BYTES = 3 << 20  # a megabyte each of weights, values and code
_ANY_CUDA_ERROR = ("CUDA error", "cuda runtime error", "CUDNN_STATUS", "CUBLAS_STATUS")


@dataclass(frozen=True)
class Findings:
    """What the checks after the search found. A check that was stopped leaves its default."""

    plan: Plan  # with the values zeroed that do not matter
    described: Outcome
    bare: Outcome | None = None  # the failing run with the guard off
    packed: bytes | None = None  # the bundle without its batch, small enough to embed


@dataclass(frozen=True)
class Handover:
    bundle: Bundle
    device: Device
    reduction: Reduction
    findings: Findings
    out: Path
    scratch: Path
    tester: Tester
    fixed: bool
    redact: bool

    def write(self, report: Report) -> Report:
        """Returns the report with the test's verdict."""
        complaint = ""
        for number, reproducer in enumerate(self._reproducers(report)):
            folder = Path(tempfile.mkdtemp(dir=self.scratch))
            (folder / TEST_FILE).write_text(reproducer.render(), encoding="utf-8")
            if reproducer.packed:
                self.tester.start(folder, self.device.visible)  # runs while minimal.pt is written
            if not number:
                shutil.copyfile(folder / TEST_FILE, self.out / TEST_FILE)
                self._write_minimal()
            if not reproducer.packed:
                _link(self.out / MINIMAL_BUNDLE, folder / MINIMAL_BUNDLE)
                self.tester.start(folder, self.device.visible)
            try:
                results = self.tester.results(self.reduction.trials.stopped)
            except Stopped:
                return _noted(report, "The job was stopped before the pytest file had run.")
            if set(results.statuses.values()) == {"SKIPPED"}:
                return _noted(report, "The tests skip here, and say what they need to fail.")
            if self._as_expected(results):
                shutil.copyfile(folder / TEST_FILE, self.out / TEST_FILE)
                return report.model_copy(update={"test_verified": True})
            complaint = complaint or results.last_words()
        return _noted(report, f"The pytest file did not do as expected here: {complaint}")

    def _reproducers(self, report: Report) -> Iterator[Reproducer]:
        """The most useful file first, then plainer ones in case it does not reproduce."""
        findings, trials = self.findings, self.reduction.trials
        best = Reproducer(
            _heading(report),
            self._expectation(),
            self.bundle,
            cut(self.reduction.layout.root, findings.plan),
            findings.packed,
            trials.conditions.seed,
            findings.described.sources or imported_sources(),  # a process that died sent none
            findings.described.call,
            trials.redirected,
            trials.written_for_cpu,
        )
        if best.packed and len(best.render()) > MAX_FILE_BYTES:
            best = replace(best, packed=None)
        yield best
        if best.call:
            yield replace(best, call=None)
        if best.packed:
            yield replace(best, call=None, packed=None)

    def _expectation(self) -> Expectation:
        trials, bug, bare = self.reduction.trials, self.reduction.bug, self.findings.bare
        on_gpu = Expectation(
            {},
            "cuda",
            isolate=True,
            repeats=max(LEAST_REPEATS, 2 * trials.repeats),
            timeout=4 * trials.longest_timeout + CHILD_START_SECONDS,
            fixed=self.fixed,
        )
        if bare is None and bug.traced:
            violation = bug.traced.violation
            texts = (*_ANY_CUDA_ERROR, *cuda_texts_of(violation))
            fields = {"message": _any_of(filter(None, texts))}
            may_pass = self._why_it_may_pass(violation.cuda_text)
            return replace(on_gpu, fields=fields, until=violation.until, may_pass=may_pass)
        seen = bare or self.reduction.outcome
        assert seen.raised
        failure, device = seen.raised.failure, self.device.type
        fields = {"error": seen.raised.type, "message": ""}
        if failure.op != seen.raised.type and failure.kind != "hang":  # an exception
            fields["message"] = message_pattern(failure.message)
            fields |= {} if failure.module is None else {"module": failure.module}
            if failure.kind in STICKY:  # its type and its wording differ between releases
                del fields["error"]
                fields["message"] = _device_error_pattern(failure)
        timeout = seen.seconds + CHILD_START_SECONDS if failure.kind == "hang" else on_gpu.timeout
        isolate = device != "cpu" or seen.needs_restart or bool(self.bundle.step.backends)
        return replace(on_gpu, fields=fields, device=device, isolate=isolate, timeout=timeout)

    def _why_it_may_pass(self, cuda_text: str) -> str | None:
        if not cuda_text:
            return "CUDA does not check this, so only compute-sanitizer or chance shows it."
        if self.device.type == "cuda":
            return "This GPU accepts the call, as did the one that badbatch tried."
        return None

    def _write_minimal(self) -> None:
        step, root = self.bundle.step, self.reduction.layout.root
        batch = cut(root, self.findings.plan if self.redact else self.reduction.plan)
        stored = {**self.bundle.unused, **step.stored, **batch.value}
        if step.placement.batch is not None:
            on_host = step.placement.host_leaves(root)
            staying = {id(leaf.value) for leaf in batch.leaves() if leaf.path in on_host}
            moving = (each for each in tensors_in(batch.value) if id(each) not in staying)
            stored["on_gpu"] = Placement(step.placement.model, tuple(moving)).as_key()
        seed = self.reduction.trials.conditions.seed
        if seed is not None or (self.reduction.needs_seed and stored.get("rng_state") is None):
            stored["rng_state"] = torch.Generator().manual_seed(seed or 0).get_state()
            stored.pop("cuda_rng_state", None)
            if self.device.type == "cuda":  # its state is the seed, and an offset of 0
                stored["cuda_rng_state"] = torch.tensor([seed or 0, 0]).view(torch.uint8)
        saving.write(stored, self.out / MINIMAL_BUNDLE, self.bundle.record)

    def _as_expected(self, results: Results) -> bool:
        wanted = {OPERATOR_TEST: "PASSED", MODEL_TEST: "FAILED" if self.fixed else "PASSED"}
        agrees = all(status == wanted[name] for name, status in results.statuses.items())
        return (
            agrees
            and MODEL_TEST in results.statuses
            and (STILL_FAILS in results.output or not self.fixed)
        )


def _device_error_pattern(failure: Failure) -> str:
    """Matches the CUDA error, and the assert in any of the wordings that its operator has had."""
    error = message_pattern(failure.message.partition("\n")[0].rpartition(": ")[2])
    if (condition := failed_assert(failure.message)) is None:
        return error
    rules = (rule for rule in RULES if condition in rule.cuda_texts)
    conditions = [condition, *(text for rule in rules for text in rule.cuda_texts)]
    return f"{error}(?s:.*)Assertion `(?:{_any_of(conditions)})` failed"


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(re.escape(text).replace("\\ ", " ") for text in dict.fromkeys(texts))


def _heading(report: Report) -> str:
    assert report.failure
    paragraphs = [
        report.cause,
        f"The failure is {summary.place(report.failure)}. It was {summary.evidence(report)}, "
        f"under torch {torch.__version__}. Weights and values that made no difference are zeros.",
        report.likely_fix,
        "Written by badbatch. Run it with `pytest`.",
    ]
    return "\n\n".join(
        textwrap.fill(each, 96, break_long_words=False) for each in paragraphs if each
    )


def _noted(report: Report, note: str) -> Report:
    return report.model_copy(update={"notes": [*report.notes, note]})


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)

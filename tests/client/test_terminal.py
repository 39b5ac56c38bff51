"""What a person sees: help, progress, the ending, and the report in a notebook."""

import io
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from rich.text import Text

from badbatch import Report
from badbatch.contract.report import Progress
from badbatch.output.progress import REMINDER_SECONDS, ProgressLine
from badbatch.output.terminal import ending
from jobs import BADBATCH

COMMANDS = ["", "run", "scan", "shrink", "explain", "doctor", "serve", "worker", "token"]
COMMANDS += ["token create", "token list", "token revoke"]
MANUAL = (Path(__file__).parents[2] / "docs/reference/cli.md").read_text()


def crowded(text):
    """A report with `text` in every place that a user's words can reach."""
    failure = {"kind": text, "module": text, "message": text}
    return Report(
        outcome="shrunk",
        device="cpu",
        cause=text,
        failure=failure,
        other_failures=[failure] * 9,
        notes=[text] * 30,
        shapes=[{"path": text, "before": [64, 9], "after": [1, 1]}] * 40,
        elements={"before": 23040, "after": 40},
        **dict.fromkeys(("trials", "checks", "restarts", "seconds"), 1),
    )


@pytest.mark.parametrize("words", COMMANDS)
def test_help_has_examples_and_documented_flags_and_imports_no_torch(words):
    command = [sys.executable, "-X", "importtime", *BADBATCH[1:], *words.split(), "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"  badbatch {words}" in done.stdout.partition("examples:")[2]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"torch", "pydantic", "httpx"}
    flags = {word for word in done.stdout.split() if word.startswith("--") and word[-1].isalpha()}
    assert {flag for flag in flags if flag not in MANUAL} <= {"--config", "--epochs"}


def test_a_terminal_gets_one_line_that_never_wraps_and_is_then_erased(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    ours, theirs = pty.openpty()
    with open(theirs, "w") as stream, open(ours, "rb", buffering=0) as screen:
        with ProgressLine(stream) as line:
            line.show(Progress(phase="shrinking", trials=3, elements=1200))
            line.say("queued", "\x1b[2J" + "why " * 50)
            line.say("scanning", "1 of 2", 0.5)
        print(end="\0", file=stream, flush=True)
        sent = b"".join(iter(lambda: screen.read(1), b"\0")).decode()
    assert sent.endswith("\x1b[2K") and "\x1b[2J" not in sent
    drawn = (Text.from_ansi(x.replace("\r\n", "")).plain.strip() for x in sent.split("\r\x1b[2K"))
    first, second, last, *_ = filter(None, drawn)
    assert (first, len(second)) == ("shrinking: 1,200 elements, 3 trials", 80)
    assert last.startswith("scanning: 1 of 2 ") and "\u2501" in last


def test_a_pipe_gets_a_line_for_each_phase_and_a_reminder():
    stream, trials = io.StringIO(), 0
    line = ProgressLine(stream, now=lambda: trials * REMINDER_SECONDS / 4)
    for trials in range(6):
        line.show(Progress(phase="shrinking", trials=trials, elements=9))
    line.say("testing")
    assert stream.getvalue().splitlines() == [
        "shrinking: 9 elements, 0 trials",
        "shrinking: 9 elements, 4 trials",
        "testing",
    ]


def test_a_crowded_ending_fits_one_screen(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")
    report = crowded("a remark of some length " * 3)
    assert "pytest" not in ending(report, Path("my out")), "an unverified test is not suggested"
    lines = ending(report.model_copy(update={"test_verified": True}), Path("my out")).splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80
    assert lines[0].startswith("Cause") and lines[-1].endswith("pytest 'my out/test_reproducer.py'")
    assert "[64, 9] -> [1, 1]" in " ".join(" ".join(lines).split())
    assert lines[-3].endswith("remarks in report.md")


def test_a_users_text_stays_text():
    report = crowded("<img src=x>\x1b[2J")
    assert "<img" not in report._repr_html_() and "&lt;img src=x&gt;" in report._repr_html_()
    assert "\x1b" not in str(report)


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_gives_no_traceback(unbuffered, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*BADBATCH, "token", "create", "ada"]
    env = {**os.environ, "PYTHONUNBUFFERED": unbuffered}
    with open(writer, "w") as closed:
        done = subprocess.run(command, cwd=tmp_path, env=env, stdout=closed, stderr=subprocess.PIPE)
    assert done.stderr == b""

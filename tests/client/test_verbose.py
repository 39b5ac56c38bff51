"""The engine's log records reach `logging` and `-v`, with a small script in the engine's place."""

import json
import logging
import pty
import sys

import pytest

import badbatch
from badbatch.cli import main
from badbatch.cli.verbose import logging_to_stderr
from badbatch.contract.request import Request
from badbatch.output.progress import ProgressLine
from badbatch.processes.child import running
from badbatch.processes.supervisor import EngineProcess

REPORT = {"outcome": "shrunk", "device": "cpu", "cause": "", "elements": {"before": 2, "after": 1}}
REPORT |= dict.fromkeys(("trials", "checks", "restarts", "seconds"), 1)
RECORDS = [
    [logging.DEBUG, "badbatch.batch", "100% \x1b[2Jrefused"],
    [logging.ERROR, "badbatch_api", "not the engine's"],
    [logging.ERROR, "", "nor this"],
]
ENGINE = """
import json, sys
from badbatch.processes.channel import Channel
parent = Channel.to_parent()
if json.loads(parent.receive()["request"])["verbose"] or sys.argv[3] == "always":
    for record in json.loads(sys.argv[1]):
        parent.send({"log": record})
parent.send({"report": json.loads(sys.argv[2])})
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def engine(logs="if asked"):
    arguments = [json.dumps(RECORDS), json.dumps(REPORT), logs]
    return EngineProcess(lambda _: running([sys.executable, "-c", ENGINE, *arguments]))


@pytest.mark.parametrize("level", [logging.DEBUG, logging.INFO])
def test_the_library_gets_records_if_debug_is_enabled(level, caplog, monkeypatch):
    monkeypatch.setattr("badbatch.client.local_job.local_engine", lambda _: engine())
    caplog.set_level(level, "badbatch")
    caplog.handler.setLevel(logging.DEBUG)
    badbatch.shrink("bundle.pt", quiet=True)
    expected = [("badbatch.batch", logging.DEBUG, "100%  [2Jrefused")]
    assert caplog.record_tuples == (expected if level == logging.DEBUG else [])


def test_the_flag_prints_records_to_stderr_for_that_command_only(capsys, monkeypatch):
    monkeypatch.setattr("badbatch.client.local_job.local_engine", lambda _: engine())
    assert main(["shrink", "bundle.pt", "--json", "-v"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["outcome"] == "shrunk" and err == "badbatch.batch: 100%  [2Jrefused\n"
    assert main(["shrink", "bundle.pt", "--json"]) == 0
    assert capsys.readouterr().err == ""


def test_a_record_that_was_not_asked_for_is_refused(caplog):
    with engine("always") as process, pytest.raises(badbatch.BadbatchError) as caught:
        process.run(Request("bundle", "out"))
    assert caught.value.code == "engine_died" and not caplog.records


def test_on_a_terminal_a_record_replaces_the_progress_line(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    with open(theirs, "w") as stream, open(ours, "rb", buffering=0) as screen:
        monkeypatch.setattr(sys, "stderr", stream)
        with logging_to_stderr(True), ProgressLine(stream) as line:
            line.say("shrinking")
            logging.getLogger("badbatch.batch").debug("refused")
        shown = screen.readline().decode().split("\r\x1b[K")
    assert shown[0].endswith("shrinking") and shown[1:] == ["badbatch.batch: refused\r\n"]

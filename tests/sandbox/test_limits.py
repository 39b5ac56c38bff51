"""Limits and clearing up, with a small script in the sandboxed of the engine."""

import os
import subprocess
import sys

import psutil
import pytest

from badbatch.contract.errors import BadbatchError, BadInput
from badbatch.contract.request import Request
from badbatch_worker.sandbox import process_group, sandboxed_engine, watchdog
from badbatch_worker.sandbox.folder import open_result
from badbatch_worker.sandbox.limits import JobLimits
from service.harness import alive, eventually

FORK = "[os.fork() or time.sleep(600) for _ in range(8)]"
EXCESSES = {
    "time": ("BADBATCH_JOB_SECONDS", "1", ""),
    "memory": ("BADBATCH_JOB_MEMORY", "100MiB", "held = b'x' * (200 << 20)"),
    "process": ("BADBATCH_JOB_PROCESSES", "4", FORK),
    "disk": (
        "BADBATCH_JOB_DISK",
        "1MiB",
        "held = [tempfile.TemporaryFile() for _ in range(9)]\n"
        "for file in held: file.write(bytes(1 << 19))",
    ),
}


def engine(script):
    return [sys.executable, "-c", f"import os, tempfile, time\n{script}\ntime.sleep(600)"]


def run(script, monkeypatch):
    monkeypatch.setattr(sandboxed_engine, "COMMAND", engine(f"os.read(0, 1)\n{script}"))
    with (
        sandboxed_engine.SandboxedEngine("cpu") as sandboxed,
        pytest.raises(BadbatchError) as caught,
    ):
        sandboxed.run(Request("bundle", "out"))
    assert not sandboxed.folder.exists()
    return caught.value


@pytest.mark.parametrize("name", EXCESSES)
def test_a_job_that_will_not_stop_is_ended_and_told_why(name, need, monkeypatch):
    need()
    setting, value, script = EXCESSES[name]
    monkeypatch.setenv(setting, value)
    monkeypatch.setattr(watchdog, "EXIT_SECONDS", 0.3)
    error = run(script, monkeypatch)
    assert error.code == f"{name}_limit"
    assert setting in error.remedy


@pytest.mark.parametrize("line", ["b'[' * 9999", "b'x' * (17 << 20)", "b'{\"report\": {}}'"])
def test_nonsense_from_the_engine_is_an_error(line, monkeypatch):
    script = f"os.write(1, len({line}).to_bytes(8, 'big') + {line}); os._exit(1)"
    assert run(script, monkeypatch).code == "engine_died"


def test_a_killed_worker_leaves_nothing_behind():
    script = f"""
from badbatch_worker.sandbox import sandboxed_engine
sandboxed_engine.COMMAND = {engine(FORK)!r}
sandboxed = sandboxed_engine.SandboxedEngine("cpu")
print(sandboxed._process.pid, sandboxed.folder, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as worker:
        leader, folder = worker.stdout.readline().split()
        eventually(lambda: len(process_group.members(int(leader))) == 9)
        processes = psutil.Process(worker.pid).children(recursive=True)
        worker.kill()
    eventually(lambda: not alive(processes))
    assert not os.path.exists(folder)


def test_only_a_plain_file_is_a_result(tmp_path, canary):
    (tmp_path / "link").symlink_to(canary)
    (tmp_path / "out").symlink_to(tmp_path)
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    assert not any(open_result(tmp_path, name) for name in ("link", "folder", "pipe", "absent"))
    assert not open_result(tmp_path / "out", "canary")
    with open_result(tmp_path, "canary") as file:
        assert file.read() == b"secret"


@pytest.mark.parametrize(("text", "size"), [("8GiB", 8 << 30), ("1.5 MB", 3 << 19), ("7", 7)])
def test_sizes(text, size, monkeypatch):
    monkeypatch.setenv("BADBATCH_JOB_DISK", text)
    assert JobLimits().job_disk == size


@pytest.mark.parametrize("value", ["0", "-1", "8 parsecs", "9" * 400])
@pytest.mark.parametrize("setting", ["SECONDS", "MEMORY", "READABLE"])
def test_a_bad_setting_is_named(setting, value, monkeypatch):
    monkeypatch.setenv(f"BADBATCH_JOB_{setting}", value)
    with pytest.raises(BadInput, match=f"BADBATCH_JOB_{setting} cannot be"):
        sandboxed_engine.SandboxedEngine("cpu")

"""`serve` stays clear of a known crash of Python, and says where any other happened."""

import re
import resource
import signal

import psutil
import pytest

from service.harness import BUNDLE, Server

# At this threshold nearly every allocation would start a collection.
COLLECTIONS = """
import gc, os, threading

def note(phase, _):
    if phase == "start" and threading.active_count() > 1:
        os.write(2, f"garbage collected in {threading.current_thread().name}\\n".encode())

gc.callbacks.append(note)
gc.set_threshold(10)
"""


def test_no_thread_collects_garbage_in_the_middle_of_its_work(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(COLLECTIONS)
    settings = {"PYTHONPATH": str(tmp_path), "BADBATCH_SWEEP_SECONDS": "0.05"}
    with Server(tmp_path, "--workers", 0, **settings) as server:
        assert server.job(server.submit(BUNDLE))["status"] == "queued"
        server.expect(r"(?s)is queued.*garbage collected")
        assert set(re.findall(r"garbage collected in (.*)\n", server.output)) == {"collect"}


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs prlimit")
def test_a_crash_leaves_its_stack_in_the_log(tmp_path):
    with Server(tmp_path, "--workers", 0) as server:
        psutil.Process(server.process.pid).rlimit(resource.RLIMIT_CORE, (0, 0))
        server.process.send_signal(signal.SIGSEGV)
        server.expect(r'(?s)Segmentation fault.*serve\.py", line \d+ in serve')

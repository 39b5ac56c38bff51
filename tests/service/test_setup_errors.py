"""A worker that cannot be set up is not restarted, and its error reaches the user."""

import re
import sys

import pytest

from service.harness import PATIENCE, Server, run_demo

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs the sandbox")

# Like some monitoring agents, it starts a thread in Python, which then cannot be confined.
AGENT = """
import threading, time
threading.Thread(target=time.sleep, args=[600], daemon=True).start()
"""
ERROR = "badbatch: The sandbox's self-test failed: A package started a thread"


@pytest.fixture
def agent(tmp_path):
    (tmp_path / "agent").mkdir()
    (tmp_path / "agent" / "sitecustomize.py").write_text(AGENT)
    return {"PYTHONPATH": str(tmp_path / "agent")}


def test_serve_ends_with_the_error_of_its_last_worker(tmp_path, agent):
    with Server(tmp_path, "--workers", 2, "--device", "cpu", **agent) as server:
        assert server.process.wait(PATIENCE) == 2
    assert server.output.splitlines()[-2].startswith(ERROR)
    assert server.output.count("self-test failed") == 2  # once for each worker


def test_the_demo_ends_and_shows_the_error(tmp_path, agent):
    done = run_demo(tmp_path, **agent)
    assert done.returncode == 1 and ERROR in done.stderr


def test_a_worker_that_crashes_is_restarted(tmp_path):
    with Server(tmp_path, "--device", "cpu") as server:
        pid = int(server.expect(r"worker (\d+) takes jobs")[1])
        next(each for each in server.descendants() if each.pid == pid).kill()
        server.expect(rf"(?s)worker {pid} ended with status -9.*takes jobs")
        assert len(set(re.findall(r"worker (\d+) takes jobs", server.output))) == 2

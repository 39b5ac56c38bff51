import subprocess

import pytest

from service.harness import Server, free_port, need


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """A server with no worker, so that the test decides what becomes of a job."""
    with Server(tmp_path_factory.mktemp("api"), "--workers", 0) as server:
        yield server


@pytest.fixture
def redis_url(tmp_path):
    port = free_port()
    command = [need("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Ready to accept" in line for line in process.stdout)
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            process.terminate()
